#pragma once

#include "polykern/info.h"
#include "polykern/ops/attention.h"
#include "polykern/ops/batch_norm.h"
#include "polykern/ops/causal_conv1d.h"
#include "polykern/ops/cross_entropy.h"
#include "polykern/ops/experts.h"
#include "polykern/ops/glu.h"
#include "polykern/ops/kda.h"
#include "polykern/ops/linear.h"
#include "polykern/ops/moe.h"
#include "polykern/ops/nms.h"
#include "polykern/ops/norm.h"
#include "polykern/ops/quantize.h"
#include "polykern/ops/rope.h"
#include "polykern/ops/routing.h"
#include "polykern/ops/wkv.h"
#include "polykern/run.h"
#include "polykern/signature.h"

namespace POLYKERN_PUBLIC polykern {

template <class... Ops>
struct OperatorList {};

/// Every operator. The bindings expose what is listed here.
using Operators =
    OperatorList<Wkv, WkvBackward, Rope, MoeDispatch, MoeDispatchBackward, MoePermute, MoeCombine,
                 MoeCombineBackward, BatchNorm, BatchNormBackward, MulticlassNms, Kda, KdaDecode,
                 KdaBackward, Attention, AttentionBackward, AttentionDecode, Quantize, Dequantize,
                 QuantizeWeight, DequantizeWeight, RepackWeight, Int8Matmul, A8w8Linear,
                 WeightOnlyLinear, WeightOnlyLinearBackward, Matmul, MatmulBackward, RmsNorm,
                 RmsNormBackward, LayerNorm, LayerNormBackward, NormRope, NormRopeBackward, Glu,
                 GluBackward, CausalConv1d, CausalConv1dBackward, CausalConv1dDecode, CrossEntropy,
                 CrossEntropyBackward, LinearCrossEntropy, LinearCrossEntropyBackward,
                 GroupedMatmul, GroupedMatmulBackward, MoeExperts, MoeExpertsBackward, MoeRoute,
                 MoeRouteBackward>;

}  // namespace POLYKERN_PUBLIC polykern
