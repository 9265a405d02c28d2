"""Text, images and sound in the forms that transformers' models take."""

import inspect

import torch

FRAMES = 96
_TOWERS = ("vision_config", "encoder_config", "audio_config", "encoder")


def _setting(config, names, default):
    parts = [getattr(config, x, None) for x in _TOWERS]
    parts = [x.to_dict() if hasattr(x, "to_dict") else x or {} for x in [*parts, config]]
    return next(filter(None, (x.get(name) for x in parts for name in names)), default)


def _images(config, takes):
    side = _setting(config, ["image_size"], 128)
    side = list(side)[-2:] if isinstance(side, list | tuple) else [side] * 2
    side = side if all(isinstance(x, int) and x <= 512 for x in side) else [128, 128]
    colours, frames = _setting(config, ["num_channels"], 3), _setting(config, ["num_frames"], 2)
    shapes = [(2, colours, *side), (2, frames, colours, *side)]
    images = [{x: torch.randn(y)} for y in shapes for x in ("pixel_values", "pixel_values_videos")]

    patch = _setting(config, ["patch_size"], 14)
    if isinstance(patch, int) and (grid := next((x for x in takes if "grid_thw" in x), None)):
        steps = _setting(config, ["temporal_patch_size"], 1)
        grids = {grid: torch.tensor([[1, 4, 4], [1, 4, 8]])}
        for shape in [(48, 3 * steps * patch**2), (48, 3, patch, patch), (1, 48, 3, patch, patch)]:
            images.append({next(iter(takes)): torch.randn(shape)} | grids)
    return images


def _sounds(config):
    names = ["num_mel_bins", "input_feat_per_channel", "input_dim", "feature_projection_input_dim"]
    bins = _setting(config, names, 80)
    shapes = [(2, FRAMES, bins), (2, bins, FRAMES), (2, FRAMES, 4 * bins), (2, FRAMES, 128)]
    sounds = [{"input_features": torch.randn(x)} for x in shapes]
    shapes = [(2, 4000), (2, 1, 4000), (2, _setting(config, ["max_length"], FRAMES), bins)]
    return sounds + [{"input_values": torch.randn(x)} for x in shapes]


def possible_inputs(model):
    torch.manual_seed(1)
    takes = inspect.signature(model.forward).parameters
    text = {"input_ids": torch.randint(4, 30, (2, 24))}
    others = _images(model.config, takes) + _sounds(model.config)
    choices = [x for x in [text, *others, *(text | x for x in others)] if set(x) <= set(takes)]
    choices.sort(key=lambda x: str(model.main_input_name) not in x)
    extras = {
        "decoder_input_ids": torch.randint(4, 30, (2, 11)),
        "qformer_input_ids": text["input_ids"],
        "bbox": torch.randint(50, (2, 24, 4)).sort().values,
    }
    extras = {name: x for name, x in extras.items() if name in takes}
    masks = {"input_features_mask": torch.ones(2, FRAMES, dtype=torch.int64)}
    masks["attention_mask"] = torch.ones_like(text["input_ids"])
    more = [{}, *({name: x} for name, x in masks.items() if name in takes)]
    return [x | extras | y for y in more for x in choices]
