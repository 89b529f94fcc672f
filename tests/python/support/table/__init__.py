"""The one table of cases. Every row says why it exists, and runs on every back end present.

Sizes such as 200 x 136 end in partial tiles yet keep rows and columns multiples of 16 bytes, so that the GPU stages
epilogue tensors with TMA. Odd sizes and shifted or spread layouts take its direct path.
"""

from support.table import epilogues, products, ragged, ragged_epilogues, reductions, schedules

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
)
CASES = [case for group in GROUPS for case in group()]
