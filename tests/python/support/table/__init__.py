"""The one table of cases. Every row says why it exists, and runs on every back end present.

Sizes such as 200 x 136 end in partial tiles yet keep rows and columns multiples of 16 bytes, so that the GPU stages
epilogue tensors with TMA. Odd sizes and shifted or spread layouts take its direct path.
"""

from support.table import (
    eight_bit,
    eight_bit_outputs,
    epilogues,
    products,
    ragged,
    ragged_epilogues,
    reductions,
    schedules,
)

GROUPS = (
    products.shapes,
    products.types_and_majors,
    products.operand_layouts,
    products.batches,
    epilogues.inputs,
    epilogues.outputs,
    epilogues.functions,
    epilogues.widths,
    products.matmul_calls,
    schedules.tiles_and_clusters,
    schedules.features_by_schedule,
    reductions.reduction_shapes,
    reductions.reduction_forms,
    reductions.reduction_widths,
    reductions.reductions_by_schedule,
    epilogues.stochastic_rounding,
    products.concats,
    schedules.dynamic_schedules,
    ragged.lengths,
    ragged.layouts,
    ragged.gathers,
    ragged.configs,
    ragged_epilogues.matrices_and_vectors,
    ragged_epilogues.reductions,
    ragged_epilogues.stochastic_rounding,
    ragged_epilogues.matmul_calls,
    ragged_epilogues.concats,
    eight_bit.pairings,
    eight_bit.outer_scales,
    eight_bit.block_scales,
    eight_bit.sizes_and_layouts,
    eight_bit.weight_only,
    eight_bit.zero_points,
    eight_bit.groups_and_gathers,
    eight_bit.gates_and_concats,
    eight_bit.epilogues,
    eight_bit.configs,
    eight_bit_outputs.inputs_and_outputs,
    eight_bit_outputs.given_scales,
    eight_bit_outputs.fused_quantization,
    eight_bit_outputs.unfused_quantization,
)
CASES = [case for group in GROUPS for case in group()]
