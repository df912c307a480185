"""Makes another process's output safe to show."""


def as_text(printed: bytes) -> str:
    """With whatever a terminal would act on spelled out, but for newlines and tabs."""
    text = printed.decode(errors="replace").replace("\r\n", "\n")
    if text.replace("\n", "").isprintable():
        return text
    return "".join(each if each.isprintable() or each in "\n\t" else ascii(each)[1:-1] for each in text)
