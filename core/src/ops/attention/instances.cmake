set(types gpu::Float16 gpu::BFloat16 float)
polykern_instantiate(gpu/portable_forward.cuh
  "void forward_in_tiles<@>(const Forward&, const Context&)" ${types})
polykern_instantiate(gpu/portable_backward.cuh
  "void backward_in_tiles<@>(const Backward&, const Context&, Workspace&)" ${types})
polykern_instantiate(gpu/split_kernel.cuh
  "void split::forward<@>(const Forward&, const Context&, Workspace&)" ${types})
