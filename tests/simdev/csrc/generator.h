// Random generators of the simulated devices. Each wraps a CPU generator of its own, which the kernels draw
// from.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "streams.h"

namespace simdev {

class SimGenerator final : public c10::GeneratorImpl {
 public:
  explicit SimGenerator(int device, at::Generator source = at::detail::createCPUGenerator())
      : GeneratorImpl(c10::Device(kSim, device), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        source_(std::move(source)) {}

  const at::Generator& source() const { return source_; }

  void set_current_seed(uint64_t seed) override { impl().set_current_seed(seed); }
  uint64_t current_seed() const override { return impl().current_seed(); }
  uint64_t seed() override { return impl().seed(); }
  void set_offset(uint64_t offset) override { impl().set_offset(offset); }
  uint64_t get_offset() const override { return impl().get_offset(); }
  void set_state(const c10::TensorImpl& state) override { impl().set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return impl().get_state(); }

 private:
  c10::GeneratorImpl& impl() const { return *source_.unsafeGetGeneratorImpl(); }
  SimGenerator* clone_impl() const override { return new SimGenerator(device_.index(), source_.clone()); }

  at::Generator source_;
};

// Python makes these when it registers the devices. Never destroyed, as Python may be gone by then.
inline auto& default_generators = *new std::array<at::Generator, kDeviceCount>;

}  // namespace simdev
