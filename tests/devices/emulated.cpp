// A torch backend, "emu", that computes with the CPU's kernels. emulated.py builds and registers it.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>

using namespace at;
using std::optional;

namespace {

constexpr auto EMU = kPrivateUse1;
constexpr DeviceIndex DEVICES = 2;
thread_local DeviceIndex current = 0;
thread_local StreamId streams[DEVICES];
thread_local int in_fallback = 0;  // whose own copies to the CPU and back do not count
std::mutex guard;
std::map<std::string, int64_t> counts;
std::map<const char*, size_t> pinned;

void count(const std::string& what, int64_t n = 1) {
    if (in_fallback) return;
    std::lock_guard lock(guard);
    counts[what] += n;
}

// CUDA would make the host wait here.
void waits(const std::string& why) { count("wait:" + why); }

Device resolved(Device device) {
    TORCH_CHECK(device.index() < DEVICES, "invalid device ordinal");
    return device.has_index() ? device : Device(EMU, current);
}

struct Memory : Allocator {
    bool pins;
    explicit Memory(bool pins) : pins(pins) {}

    DataPtr allocate(size_t size) override {
        void* data = c10::alloc_cpu(size);
        if (size) memset(data, 0x7f, size);  // so that no test passes on memory that happens to be zero
        if (!pins) return {data, data, c10::free_cpu, Device(EMU, current)};
        count("pin on " + std::to_string(current));
        std::lock_guard lock(guard);
        pinned[static_cast<char*>(data)] = size;
        return {data, data, unpin, Device(kCPU)};
    }
    static void unpin(void* data) {
        std::lock_guard lock(guard);
        pinned.erase(static_cast<char*>(data));
        c10::free_cpu(data);
    }
    void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} memory(false), pinning(true);

bool is_pinned(const void* data) {
    auto address = static_cast<const char*>(data);
    std::lock_guard lock(guard);
    auto block = pinned.upper_bound(address);
    return block != pinned.begin() && (--block, address < block->first + block->second);
}

// Streams and events are only names: all work is done at once.
struct Guard : c10::impl::DeviceGuardImplInterface {
    DeviceType type() const override { return EMU; }
    DeviceIndex deviceCount() const noexcept override { return DEVICES; }
    Device getDevice() const override { return {EMU, current}; }
    void setDevice(Device device) const override { current = resolved(device).index(); }
    void uncheckedSetDevice(Device device) const noexcept override {
        if (device.has_index()) current = device.index();
    }
    Device exchangeDevice(Device device) const override {
        auto before = getDevice();
        setDevice(device);
        return before;
    }
    Stream getStream(Device device) const override {
        return Stream(Stream::UNSAFE, resolved(device), streams[resolved(device).index()]);
    }
    Stream getNewStream(Device device, int) const override {
        static std::atomic<int> made;
        return Stream(Stream::UNSAFE, resolved(device), ++made);
    }
    Stream exchangeStream(Stream stream) const override {
        auto before = getStream(stream.device());
        streams[stream.device_index()] = stream.id();
        return before;
    }
    void record(void** event, const Stream&, DeviceIndex, c10::EventFlag) const override { *event = &memory; }
    void block(void*, const Stream&) const override { count("stream follows event"); }
    bool queryEvent(void*) const override { return true; }
    void synchronizeEvent(void*) const override { waits("synchronize"); }
    void synchronizeStream(const Stream&) const override { waits("synchronize"); }
    void synchronizeDevice(DeviceIndex) const override { waits("synchronize"); }
};

struct Random : c10::GeneratorImpl {
    Generator host = at::detail::createCPUGenerator();
    explicit Random(DeviceIndex index) : GeneratorImpl(Device(EMU, index), DispatchKeySet(DispatchKey::PrivateUse1)) {}

    void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
    uint64_t current_seed() const override { return host.current_seed(); }
    uint64_t seed() override { return host.seed(); }
    void set_offset(uint64_t) override {}
    uint64_t get_offset() const override { return 0; }
    void set_state(const TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
    c10::intrusive_ptr<TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }
    Random* clone_impl() const override {
        auto twin = new Random(device().index());
        twin->host = host.clone();
        return twin;
    }
};

struct Hooks : PrivateUse1HooksInterface {
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasPrimaryContext(DeviceIndex) const override { return true; }
    bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
    Allocator* getPinnedMemoryAllocator() const override { return &pinning; }
    Generator getNewGenerator(DeviceIndex index) const override { return make_generator<Random>(index); }
    const Generator& getDefaultGenerator(DeviceIndex index) const override {
        static Generator generators[] = {getNewGenerator(0), getNewGenerator(1)};
        return generators[index < 0 ? current : index];
    }
} hooks;

const bool registered = (RegisterPrivateUse1HooksInterface(&hooks), true);

Tensor host_view(const Tensor& tensor) {
    if (tensor.is_cpu()) return tensor;
    auto view = from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), TensorOptions(tensor.dtype()));
    view._set_conj(tensor.is_conj());
    view._set_neg(tensor.is_neg());
    return view;
}

Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
    if (from.is_cpu() && from.numel()) {
        count("copy");
        if (streams[to.device().index()]) count("copy on a side stream");
        if (!non_blocking) waits("blocking copy");
        else if (!is_pinned(from.data_ptr())) waits("copy from pageable memory");
    }
    if (to.is_cpu() && to.numel()) waits("copy to the host");
    host_view(to).copy_(host_view(from));
    return to;
}

const Tensor& resize(const Tensor& tensor, IntArrayRef size, optional<MemoryFormat>) {
    if (tensor.sizes() != size) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
    size_t needed = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize(), held = tensor.storage().nbytes();
    if (tensor.numel() && needed > held) {
        c10::DeviceGuard on(tensor.device());
        auto larger = memory.allocate(needed);
        if (held) memcpy(larger.get(), tensor.storage().data(), held);
        tensor.storage().set_data_ptr_noswap(std::move(larger));
        tensor.storage().set_nbytes(needed);
    }
    return tensor;
}

// Runs any other operator on the CPU, once it has refused what CUDA refuses and counted where CUDA waits.
void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    static const std::set<std::string> indexing{"index", "index_put_", "_index_put_impl_"};
    static const std::set<std::string> waiting{"nonzero", "masked_select", "_local_scalar_dense", "equal", "bincount",
                                               "_unique", "_unique2", "unique_dim", "unique_consecutive"};
    const auto& declared = op.schema().arguments();
    auto name = op.schema().name().substr(strlen("aten::"));
    auto arguments = stack->end() - declared.size();
    optional<Device> device;
    bool masked = false;
    auto check = [&](const Tensor& tensor, bool is_index) {
        if (!tensor.defined() || (tensor.is_cpu() && tensor.dim() == 0)) return;
        if (tensor.is_cpu() && is_index) return waits("index from the host");
        masked |= is_index && tensor.scalar_type() == kBool;
        TORCH_CHECK(in_fallback || !device || *device == tensor.device(),
                    "Expected all tensors to be on the same device, but ", name, " got ", *device, " and ",
                    tensor.device());
        device = tensor.device();
    };
    for (size_t i = 0; i < declared.size(); i++) {
        if (arguments[i].isTensor()) check(arguments[i].toTensor(), false);
        if (!arguments[i].isList()) continue;
        for (const IValue& item : arguments[i].toListRef())
            if (item.isTensor()) check(item.toTensor(), indexing.count(name));
    }
    for (size_t i = 0; i < declared.size(); i++) {
        if (declared[i].name() != "generator") continue;
        bool given = !arguments[i].isNone() && arguments[i].toGenerator().defined();
        auto generator = given ? arguments[i].toGenerator() : hooks.getDefaultGenerator(device ? device->index() : -1);
        TORCH_CHECK(generator.device().type() == EMU, "Expected a generator on emu, but found ", generator.device());
        arguments[i] = static_cast<Random*>(generator.unsafeGetGeneratorImpl())->host;
    }
    bool size_unknown = (masked && name == "index") || (name == "repeat_interleave" && stack->back().isNone());
    if (size_unknown || waiting.count(name)) waits(name);
    struct Inside {
        Inside() { in_fallback++; }
        ~Inside() { in_fallback--; }
    } inside;
    native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

constexpr DispatchKeySet KEYS(DispatchKey::PrivateUse1);

Tensor allocated(IntArrayRef size, optional<ScalarType> dtype, optional<Layout>, optional<Device> device,
                 optional<bool>, optional<MemoryFormat> format) {
    c10::DeviceGuard on(resolved(*device));
    return at::detail::empty_generic(size, &memory, KEYS, c10::dtype_or_default(dtype), format);
}

Tensor allocated_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype, optional<Layout>,
                         optional<Device> device, optional<bool>) {
    c10::DeviceGuard on(resolved(*device));
    return at::detail::empty_strided_generic(size, stride, &memory, KEYS, c10::dtype_or_default(dtype));
}

}  // namespace

REGISTER_ALLOCATOR(EMU, &memory)
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
    m.impl("empty.memory_format", allocated);
    m.impl("empty_strided", allocated_strided);
    m.impl("_copy_from", copy);
    m.impl("_copy_from_and_resize", [](const Tensor& from, const Tensor& to) {
        return copy(from, to.resize_(from.sizes()), false);
    });
    m.impl("resize_", resize);
    m.impl("record_stream", [](Tensor&, Stream) { count("record_stream"); });
    // As with CUDA, `Module.to` then keeps each parameter, and tied weights stay tied.
    m.impl("_has_compatible_shallow_copy_type", [](const Tensor& one, const Tensor& other) {
        return one.layout() == kStrided && other.layout() == kStrided && !one.is_meta() && !other.is_meta();
    });
    m.impl("as_strided", native::as_strided_tensorimpl);
    m.impl("view", native::view);
    m.impl("_reshape_alias", native::_reshape_alias);
    m.impl("unfold", native::unfold);
    m.impl("view_as_real", native::view_as_real);
    m.impl("view_as_complex", native::view_as_complex);
    m.impl("set_.source_Tensor", native::set_tensor_);
    m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(native::set_));
    m.impl("set_.source_Storage_storage_offset", native::set_storage_cpu_);
}

TORCH_LIBRARY(emu, m) {
    m.def("generator", [](int64_t index) { return hooks.getDefaultGenerator(index); });
    m.def("counts", [] {
        c10::Dict<std::string, int64_t> found;
        std::lock_guard lock(guard);
        for (auto& [what, n] : counts) found.insert(what, n);
        return found;
    });
}
