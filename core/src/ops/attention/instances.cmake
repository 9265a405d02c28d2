set(types gpu::Float16 gpu::BFloat16 float)
polykern_instantiate(gpu/portable_forward.cuh
  "void forward_in_tiles<@>(const Forward&, const Context&, Workspace&)" ${types})
polykern_instantiate(gpu/portable_backward.cuh
  "void backward_in_tiles<@>(const Backward&, const Context&, Workspace&)" ${types})
polykern_instantiate(gpu/split_kernel.cuh
  "void split::forward<@>(const Forward&, const Context&, Workspace&)" ${types})

foreach(type gpu::Float16 gpu::BFloat16)
  set(narrow "${type},64,true ${type},96,true ${type},128,true ${type},64,false ${type},128,false")
  set(wide "${type},192,true ${type},256,true ${type},192,false ${type},256,false")
  polykern_instantiate(sm90/forward.cuh
    "void forward_on_hopper<@>(const Forward&, const Context&, Workspace&)" "${narrow} ${wide}")
  polykern_instantiate(sm90/backward.cuh
    "void backward_on_hopper<@>(const Backward&, const Context&, Workspace&)" ${narrow})
  polykern_instantiate(sm90/wide_backward.cuh
    "void wide_backward_on_hopper<@>(const Backward&, const Context&, Workspace&)" ${wide})
endforeach()
