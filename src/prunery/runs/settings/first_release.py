"""The settings that the first release hashed into a run's name. Nothing here may change."""

from typing import Any

# It gave every recipe all the others' settings too, with these values.
UNUSED: dict[str, Any] = {
    "sparsity": None,
    "keep": None,
    "finetune_lr": 1e-4,
    "criterion": "magnitude",
    "layer_floor": None,
    "filter_clip": 0.1,
    "idle_first": True,
    "round_to": 8,
    "distill": 0.0,
    "distill_temperature": 2.0,
    "pretrained_loss_weight": 0.0,
    "finetuned_loss_weight": 0.0,
    "snapshot_loss_weight": 0.0,
    "ce_loss_weight": 0.25,
    "temperature": 0.15,
    "head": "trained",
    "head_width": 128,
    "snapshots": 2,
    "snapshot_schedule": "early",
    "keep_epoch": "least-loss",
}
_SHARED = """arch pretrained small_stem rescale image_size mean std classes subset balanced exclude
regularize alpha_mixup n_holes_cutout length_cutout momentum seed epochs batch_size lr decay augment
""".split()
_PRUNE = """recipe max_drop max_class_drop dense_epochs dense_lr dense_decay ramp ramp_end
mask_interval""".split()
_TRAIN = """schedule milestones gamma warmup clip keep_epoch patience prune pruning_rate epoch_prune
prune_start_epoch skip_downsample fixed_fraction""".split()
NAMES = {"prune": {*_SHARED, *_PRUNE, *UNUSED}, "train": {*_SHARED, *_TRAIN}}
