polykern_instantiate(gpu/scan.cuh "void start_scan<@>(const Context&, const Round&, bool)"
  "Float16,64,true Float16,64,false Float16,128,true Float16,128,false Float16,256,true Float16,256,false"
  "float,64,true float,64,false float,128,true float,128,false"
  float,256,false float,256,true)
