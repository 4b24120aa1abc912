"""Pure functions from a snapshot and its past to findings."""

from ckptwatch.rules import activations, jump, learning, metrics, optimizer, resume, scale, structure, values
from ckptwatch.rules.base import Rule

RULES: tuple[type[Rule], ...] = (
    structure.DamagedFile,
    structure.EmptyTensor,
    values.NonFinite,
    values.NonFiniteOptimizer,
    values.NegativeVariance,
    values.OutlierValue,
    scale.WeightExplosion,
    scale.WeightCollapse,
    metrics.Divergence,
    structure.PrecisionLost,
    structure.StructureChanged,
    resume.ResumeMismatch,
    resume.ReplicaDrift,
    jump.Rollback,
    scale.WeightsZeroed,
    optimizer.OptimizerReset,
    optimizer.RunawayMoments,
    learning.FrozenChanged,
    jump.WeightJump,
    scale.RankCollapse,
    learning.AdapterInert,
    learning.NotLearning,
    learning.FrozenBatchNormDrift,
    activations.NonFiniteActivation,
    activations.DeadUnits,
    activations.Saturation,
    activations.ConstantOutput,
    activations.Float16Limit,
    activations.ActivationJump,
    metrics.NonFiniteMetric,
    metrics.MetricRegression,
    resume.StaleLast,
)
"""Causes come before their effects: a tensor is named by the first warning or error that sees it."""
