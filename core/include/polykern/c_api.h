/* polykern from C99, and from any language that can call C.
 *
 * Operators and arguments go by the names in the headers of polykern/ops. A program built for one
 * POLYKERN_ABI_VERSION runs, without a rebuild, on every later library of that version, whose
 * SONAME ends in it. Later libraries may add operators, optional arguments and functions. */
#ifndef POLYKERN_C_API_H_
#define POLYKERN_C_API_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#define POLYKERN_ABI_VERSION 1
#define POLYKERN_MAX_RANK 6
/* As a size, it is not known yet. As an output's ndim, it asks for a description. */
#define POLYKERN_UNKNOWN (-1)

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* After any other result than POLYKERN_OK, polykern_last_error has the message. */
typedef enum {
  POLYKERN_OK = 0,
  POLYKERN_VALUE_ERROR = 1,  /* A wrong shape, value or index. Nothing was written. */
  POLYKERN_TYPE_ERROR = 2,   /* A wrong dtype, kind or name. Nothing was written. */
  POLYKERN_DEVICE_ERROR = 3, /* The GPU failed, or the library has no back end for the device. */
  POLYKERN_OTHER_ERROR = 4
} PolykernStatus;

typedef enum {
  POLYKERN_INPUT = 0,
  POLYKERN_OUTPUT = 1, /* It is written, and a cache or a pool is read too. */
  POLYKERN_BOOL = 2,
  POLYKERN_INT = 3,
  POLYKERN_FLOAT = 4
} PolykernKind;

typedef struct {
  const char* name;
  PolykernKind kind;
  int32_t optional;
} PolykernParameter;

typedef struct {
  const char* name;
  const PolykernParameter* parameters;
  size_t parameter_count;
} PolykernOperator;

typedef struct {
  const char* name;
  PolykernKind kind;
  union {
    DLTensor* tensor; /* NULL leaves the argument out. */
    int64_t integer;  /* For POLYKERN_BOOL too. */
    double number;
  } value;
} PolykernArgument;

/* It runs on its tensors' device. Arguments may come in any order. */
typedef struct {
  const char* name;
  const PolykernArgument* arguments;
  size_t argument_count;
  void* stream; /* A cudaStream_t or hipStream_t, or NULL for the default one. */
} PolykernCall;

int32_t polykern_abi_version(void);

/* Returns every operator. The list lasts as long as the library. */
const PolykernOperator* polykern_operators(size_t* count);

/* Sets the device, dtype, ndim, shape and any strides of each output whose ndim is
 * POLYKERN_UNKNOWN. Its shape and strides need room for POLYKERN_MAX_RANK numbers. Where the inputs
 * don't settle a dtype, the output keeps its own, or gets float32 if that has 0 bits.
 *
 * No tensor needs memory. Inputs may have unknown sizes, and what depends on those is unknown too.
 * Wrong inputs give some shape, and the next two functions then name the fault. */
PolykernStatus polykern_describe_outputs(const PolykernCall* call);

/* Checks the call, and gives a size of workspace that is enough. No tensor needs memory, and no
 * memory is read. One without memory is taken to start at a multiple of 256 bytes. */
PolykernStatus polykern_workspace_bytes(const PolykernCall* call, size_t* bytes);

/* On a GPU this queues the work and returns, and the workspace must last until that is done. */
PolykernStatus polykern_run(const PolykernCall* call, void* workspace, size_t workspace_bytes);

/* Waits for the stream, and reports any bad index that a kernel has found. */
PolykernStatus polykern_wait(DLDevice device, void* stream);

/* The message of this thread's last failure. It lasts until the next one. */
const char* polykern_last_error(void);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
