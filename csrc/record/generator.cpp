#include "record/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <c10/util/hash.h>

#include <array>
#include <atomic>
#include <cstring>
#include <utility>

#include "record/tensor.h"
#include "support/made_once.h"

namespace kiln {
namespace {

// Uses atomics instead of the base's mutex, because a forked data loader seeds the generator while
// another thread may have held that mutex.
class KilnGenerator final : public c10::GeneratorImpl {
 public:
  KilnGenerator()
      : GeneratorImpl(kiln_device(), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override {
    seed_ = seed;
    offset_ = 0;
  }
  uint64_t current_seed() const override { return seed_; }
  void set_offset(uint64_t offset) override { offset_ = offset; }
  uint64_t get_offset() const override { return offset_; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return seed_;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const State state{seed_, offset_};
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(State)}, DType::Byte);
    std::memcpy(bytes.mutable_data_ptr(), state.data(), sizeof(State));
    return bytes.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "kiln: a generator's state has ", sizeof(State),
                " bytes, but this one has ", bytes.numel());
    State state{};
    std::memcpy(state.data(), bytes.data(), sizeof(State));
    seed_ = state[0];
    offset_ = state[1];
  }

  Streams take(uint64_t count) { return {seed_, offset_.fetch_add(count)}; }

  void give_back(const Streams& taken, uint64_t count) {
    uint64_t end = taken.first + count;
    offset_.compare_exchange_strong(end, taken.first);
  }

 protected:
  GeneratorImpl* clone_impl() const override {
    auto* copy = new KilnGenerator;
    copy->set_current_seed(seed_);
    copy->set_offset(offset_);
    return copy;
  }

 private:
  using State = std::array<uint64_t, 2>;

  std::atomic<uint64_t> seed_{c10::default_rng_seed_val};
  std::atomic<uint64_t> offset_{0};
};

thread_local c10::DeviceType drawing_for = kKiln;

}  // namespace

at::Generator new_generator() { return at::make_generator<KilnGenerator>(); }

const at::Generator& default_generator() {
  return made_once([] { return new_generator(); });
}

int64_t next_stream(const std::optional<at::Generator>& given) {
  if (!given || !given->defined()) return draw_stream(drawing_for);
  const at::Generator& generator = *given;
  TORCH_CHECK(generator.device().type() == kKiln,
              "Expected a 'kiln' device type for generator but found '", generator.device().type(),
              "'");
  return generator.get<KilnGenerator>()->take(1)[0];
}

int64_t Streams::operator[](uint64_t index) const {
  return static_cast<int64_t>(c10::twang_mix64(c10::twang_mix64(seed) + first + index));
}

Streams take_streams(uint64_t count) {
  return default_generator().get<KilnGenerator>()->take(count);
}

void give_back_streams(const Streams& taken, uint64_t count) {
  default_generator().get<KilnGenerator>()->give_back(taken, count);
}

const at::Generator& generator_of(c10::DeviceType device) {
  return device == kKiln ? default_generator() : at::detail::getDefaultCPUGenerator();
}

int64_t draw_stream(c10::DeviceType device) {
  if (device == kKiln) return next_stream(default_generator());
  auto& generator = *generator_of(device).get<at::CPUGeneratorImpl>();
  const std::scoped_lock lock(generator.mutex_);
  return static_cast<int64_t>(generator.random64());
}

c10::DeviceType draw_for(c10::DeviceType device) { return std::exchange(drawing_for, device); }

}  // namespace kiln
