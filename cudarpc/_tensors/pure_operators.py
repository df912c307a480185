"""The operators of other libraries that are known to be pure functions. Any other may do anything."""

PURE_OPERATORS = frozenset({
    "bitsandbytes::dequantize_4bit",
    "bitsandbytes::dequantize_blockwise",
    "bitsandbytes::gemm_4bit",
    "bitsandbytes::int8_mixed_scaled_mm",
    "bitsandbytes::int8_scaled_mm",
    "bitsandbytes::int8_vectorwise_dequant",
    "bitsandbytes::int8_vectorwise_quant",
})  # fmt: skip
