"""The keys that the importer does not read. A key is accepted only if it is known not to affect inference."""

from fyolo.model.darknet.cfg import Section

# These affect only training, or set thresholds and NMS, which the caller chooses.
_ANY_LAYER = "burnin_update dont_update learning_rate onlyforward smooth stopbackward train_only_bn"
_ANY_HEAD = "focal_loss jitter max random resize thresh"
_IGNORED_KEYS = {
    "net": """adam adversarial_lr angle aspect attention b1 b2 batch blur burn_in center cutmix decay
        dynamic_minibatch ema_alpha eps equidistant_point exposure flip gamma gaussian_noise hue label_smooth_eps
        learning_rate learning_rate_min loss_scale max_batches max_chart_loss max_crop max_ratio min_crop min_ratio
        mixup momentum mosaic mosaic_bound optimized_memory policy power random resize_step saturation scale scales
        seq_scales sgdr_cycle sgdr_mult step steps subdivisions use_cuda_graph workspace_size_limit_mb""",
    "dropout": "dropblock dropblock_size_abs dropblock_size_rel probability",
    "region": f"""{_ANY_HEAD} absolute bias_match class_scale coord_scale mask_scale noobject_scale object_scale
        rescore""",
    "yolo": f"""{_ANY_HEAD} beta_nms cls_normalizer counters_per_class delta_normalizer ignore_thresh iou_loss
        iou_normalizer iou_thresh iou_thresh_kind label_smooth_eps max_delta nms_kind obj_normalizer
        objectness_smooth show_details truth_thresh""",
}

# These enable an unsupported feature unless they have this value.
_REQUIRED_VALUES = {
    "convolutional": {
        "antialiasing": 0, "assisted_excitation": 0, "bin_output": 0, "binary": 0, "cbn": 0, "coordconv": 0,
        "dontload": 0, "dontloadscales": 0, "flipped": 0, "xnor": 0,
    },
    "maxpool": {"antialiasing": 0, "maxpool_depth": 0},
    "shortcut": {"alpha": 1, "beta": 1},
    "upsample": {"scale": 1},
    "region": {"background": 0, "classfix": 0, "coords": 4},
    "reorg": {"extra": 0, "flatten": 0, "reverse": 0},
    "reorg3d": {"reverse": 0},
}  # fmt: skip


def check_unread_keys(section: Section) -> None:
    ignored_keys = f"{_ANY_LAYER} {_IGNORED_KEYS.get(section.name, '')}".split()
    required_values = _REQUIRED_VALUES.get(section.name, {})
    for key in section.iter_unread_keys():
        if key in required_values:
            if section.get_number(key, float) != required_values[key]:
                raise section.make_error(
                    f"supports only {key}={required_values[key]}. Use a model trained that way.", key
                )
        elif key not in ignored_keys:
            raise section.make_error(
                f"has the key {key[:60]!r}, which fyolo does not support. "
                "Check its spelling, or remove it if it only affects training.",
                key,
            )
