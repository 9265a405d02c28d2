polykern_instantiate(gpu/float32/scan.cuh "void float32::start_scan<@>(const Context&, const Job&)"
  "64,true 64,false" "128,true 128,false" 256,false 256,true)
polykern_instantiate(gpu/tensor_cores/scan.cuh
  "void tensor_cores::start_scan<@>(const Context&, const Job&)"
  "64,false 64,true" "128,false 128,true" 256,false)
polykern_instantiate(gpu/tensor_cores/gradients_by_channel.cuh
  "void tensor_cores::start_gradients_by_channel<@>(const Context&, const Job&)" 64 128 256)
polykern_instantiate(gpu/tensor_cores/gradients_by_head.cuh
  "void tensor_cores::start_gradients_by_head<@>(const Context&, const Job&)" 64 128 256)
foreach(stage scan gradients_by_channel gradients_by_head)
  polykern_instantiate(sm90/${stage}.cuh
    "void sm90::start_${stage}<@>(const Context&, const sm90::Job&)" 64 128)
endforeach()
