#include "cuda/graphs.h"

#include <dlfcn.h>

#include <array>

#include "cuda/codegen.h"

namespace kiln::cuda {
namespace {

template <typename Returned, typename... Arguments>
Returned call_member(const char* symbol, void* self, Arguments... arguments) {
  void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
  void* entry = library == nullptr ? nullptr : dlsym(library, symbol);
  TORCH_CHECK(entry != nullptr, "kiln: this PyTorch has no ", symbol);
  return reinterpret_cast<Returned (*)(void*, Arguments...)>(entry)(self, arguments...);
}

// PyTorch's own class is the only way to give a capture a private pool of its allocator. A symbol
// spells out its arguments, so a release that changes them finds none, and runs without graphs.
class TorchGraph {
 public:
  // It keeps the graph beside the executable one, since updates name the nodes of the first.
  TorchGraph() { call_member<void>("_ZN2at4cuda9CUDAGraphC1Eb", self(), /*keep_graph=*/true); }
  // NOLINTNEXTLINE(bugprone-exception-escape): a class that can be made can be destroyed
  ~TorchGraph() { call_member<void>("_ZN2at4cuda9CUDAGraphD1Ev", self()); }
  TorchGraph(const TorchGraph&) = delete;
  TorchGraph& operator=(const TorchGraph&) = delete;

  void begin(c10::MempoolId_t pool) {
    constexpr int kThreadLocal = 1;  // other threads may go on using the GPU
    call_member<void>("_ZN2at4cuda9CUDAGraph13capture_beginESt4pairIyyE21cudaStreamCaptureMode",
                      self(), pool, kThreadLocal);
  }
  void end() { call_member<void>("_ZN2at4cuda9CUDAGraph11capture_endEv", self()); }
  c10::MempoolId_t pool() {
    return call_member<c10::MempoolId_t>("_ZN2at4cuda9CUDAGraph4poolEv", self());
  }
  CUgraphExec_st* instantiate() {
    call_member<void>("_ZN2at4cuda9CUDAGraph11instantiateEv", self());
    return call_member<CUgraphExec_st*>("_ZN2at4cuda9CUDAGraph19raw_cuda_graph_execEv", self());
  }

 private:
  void* self() { return storage_.data(); }

  alignas(std::max_align_t) std::array<std::byte, kTorchGraphBytes> storage_{};
};

// A kernel can be given other addresses in each run, and is cancelled by a failure.
KernelSpec copy_spec() {
  return {
      .accesses = {{}, {}},
      .body = {
          {.prim = Prim::Load, .dtype = DType::Byte, .immediate = 0},
          {.prim = Prim::Store, .dtype = DType::Byte, .operands = {0, -1, -1}, .immediate = 1}}};
}

class CudaGraph final : public LaunchGraph, private Launcher {
 public:
  CudaGraph(Gpu& gpu, const CudaKernel& copy_kernel) : gpu_(gpu), copy_kernel_(copy_kernel) {}
  ~CudaGraph() override {
    gpu_.retire([graph = std::move(graph_), pool = std::move(pool_)] {});
  }
  CudaGraph(const CudaGraph&) = delete;
  CudaGraph& operator=(const CudaGraph&) = delete;

  void capture(c10::function_ref<void(Launcher&)> work,
               std::weak_ptr<const c10::MempoolId_t>& shared_pool) {
    const Gpu::CaptureScope scope(gpu_);
    pool_ = shared_pool.lock();
    graph_ = std::make_shared<TorchGraph>();
    graph_->begin(pool_ ? *pool_ : c10::MempoolId_t{0, 0});
    try {
      work(*this);
    } catch (...) {
      end_capture();
      throw;
    }
    end_capture();
    executable_ = graph_->instantiate();
    if (!pool_) shared_pool = pool_ = std::make_shared<const c10::MempoolId_t>(graph_->pool());
  }

  void submit(c10::function_ref<void(Launcher&)> launches) override {
    const Gpu::Scope scope(gpu_);
    next_ = 0;
    launches(*this);
    TORCH_INTERNAL_ASSERT(next_ == nodes_.size());
    driver().launch_graph(executable_, gpu_.stream());
  }

 private:
  struct Node {
    CUgraphNode_st* handle;
    Grid grid;
  };

  // Before PyTorch 2.14, a failure here leaves the allocator with a pointer to the graph.
  void end_capture() {
    auto* kept_for_good = new std::shared_ptr<TorchGraph>(graph_);
    graph_->end();
    delete kept_for_good;
  }

  void enqueue(const Launch& launch) override {
    static_cast<const CudaKernel*>(launch.kernel)
        ->for_each_node(launch, [&](const KernelNode& node, const Grid& grid) {
          if (executable_ == nullptr) {
            add(node, grid);
          } else if (Node& known = nodes_.at(next_++); known.grid != grid) {
            driver().set_kernel_node(executable_, known.handle, &node);
            known.grid = grid;
          }
        });
  }

  void copy(void* to, const void* from, int64_t bytes) override {
    if (bytes == 0) return;
    const Geometry geometry{.sizes = {1, 1, bytes}, .strides = {0, 0, 0, 0, 1, 1}};
    const std::array<int64_t, 2> addresses{reinterpret_cast<intptr_t>(from),
                                           reinterpret_cast<intptr_t>(to)};
    enqueue({0, &copy_kernel_, nullptr, geometry, addresses, {}});
  }

  // What the stream's next node would depend on is the node that was just captured.
  void add(const KernelNode& node, const Grid& grid) {
    CUstream_st* stream = gpu_.stream();
    launch_node(node, stream);
    int status = 0;
    CUgraphNode_st* const* last = nullptr;
    size_t count = 0;
    driver().get_capture_info(stream, &status, nullptr, nullptr, &last, nullptr, &count);
    TORCH_INTERNAL_ASSERT(count == 1);
    nodes_.push_back({*last, grid});
  }

  Gpu& gpu_;
  const CudaKernel& copy_kernel_;
  std::shared_ptr<TorchGraph> graph_;
  std::shared_ptr<const c10::MempoolId_t> pool_;
  CUgraphExec_st* executable_ = nullptr;
  std::vector<Node> nodes_;
  size_t next_ = 0;
};

}  // namespace

std::unique_ptr<LaunchGraph> Graphs::capture(c10::function_ref<void(Launcher&)> work) {
  const Gpu::Scope scope(gpu_);
  gpu_.collect();
  if (!copy_kernel_) {
    copy_kernel_ = std::make_unique<CudaKernel>(gpu_, copy_spec(),
                                                generate_ptx(copy_spec(), /*print_ir=*/false));
  }
  auto graph = std::make_unique<CudaGraph>(gpu_, *copy_kernel_);
  graph->capture(work, pool_);
  return graph;
}

}  // namespace kiln::cuda
