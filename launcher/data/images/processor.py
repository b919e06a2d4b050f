"""The model's own processor, for images alone: the tokens that an image becomes, and its pixel values.

It always runs on Pillow, so a run does not depend on whether torchvision is installed.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ftlaunch.common.serialization import read_json, write_json
from ftlaunch.common.terminal import one_line
from ftlaunch.data.images.files import open_image
from ftlaunch.data.rows import BadRow
from ftlaunch.data.store import ImageTokens
from ftlaunch.findings import Refusal, did_you_mean, refuse

if TYPE_CHECKING:
    from torch import Tensor

PROCESSOR = "processor_config.json"
IMAGE_PROCESSOR = "preprocessor_config.json"
SETTINGS_FILES = (PROCESSOR, IMAGE_PROCESSOR, "video_preprocessor_config.json")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
"""The names under which processors say which tokens are an image's."""
_TEXT_INPUTS = ("input_ids", "attention_mask", "text_replacement_offsets", *TOKEN_TYPES)
_REMEMBERED_SIZES = 1024


def read_settings(folder: str | Path) -> dict[str, Any]:
    """The processor's files in a model's folder, by name."""
    try:
        return {name: read_json(Path(folder) / name) for name in SETTINGS_FILES if (Path(folder) / name).exists()}
    except (OSError, ValueError) as failure:
        raise _unusable(failure) from None


def copy_settings(source: str | Path, target: Path, arguments: dict[str, Any]) -> None:
    """Copies the processor's files with `tokenizer.processor_args` in them, so that other programs use those too."""
    files = read_settings(source)
    for name, value in arguments.items() if files else ():
        own, images = _known_settings(Path(source))
        if name in own:
            files.setdefault(PROCESSOR, {})[name] = value
        elif name in images:
            (files.get(PROCESSOR, {}).get("image_processor") or files[IMAGE_PROCESSOR])[name] = value
        else:
            fix = did_you_mean(name, own | images, f"use one of {', '.join(sorted(own | images))}")
            raise refuse("config", f"this model's processor has no setting {name} (tokenizer.processor_args)", fix)
    for name, settings in files.items():
        write_json(target / name, settings)


def _known_settings(folder: Path) -> tuple[set[str], set[str]]:
    processor = load_processor(folder).own
    own = set(inspect.signature(type(processor)).parameters) - {*processor.get_attributes(), "kwargs", "chat_template"}
    return own, set(processor.image_processor.valid_kwargs.__annotations__)


def _unusable(reason: object) -> Refusal:
    message = f"the model's processor for images cannot be used: {one_line(reason, 300)}"
    return refuse("processor", message, f"check its {IMAGE_PROCESSOR} and tokenizer.processor_args")


@dataclass(frozen=True)
class Expansion:
    """What a row's images become."""

    texts: list[str]
    """For each image, what takes the place of the template's image token."""
    pixel_values: int


class ImageProcessor:
    def __init__(self, own: Any) -> None:
        self.own = own
        self.token = own.image_token
        self._expansions: dict[tuple[tuple[int, int], ...], Expansion] = {}

    def _run(self, rows: Sequence[Sequence[Any]], **options: Any) -> dict[str, Any]:
        texts = [" ".join([self.token] * len(images)) for images in rows]
        return dict(self.own(text=texts, images=rows, padding=True, return_tensors="np", **options))

    def expand(self, images: Sequence[Any]) -> Expansion:
        """Takes a row's opened images. Only their sizes matter, so each set of sizes is processed once."""
        if (sizes := tuple(image.size for image in images)) not in self._expansions:
            if len(self._expansions) > _REMEMBERED_SIZES:
                self._expansions.clear()
            try:
                found = self._run([images], return_text_replacement_offsets=True)
            except (ValueError, TypeError, ArithmeticError) as failure:
                fix = "crop or scale it, or correct tokenizer.processor_args"
                raise BadRow("has an image that the model's processor refuses", fix, str(failure)[:200]) from None
            self._check(found)
            texts = [each["replacement"] for each in found["text_replacement_offsets"][0]]
            pixels = sum(np.size(value) for name, value in found.items() if name == "pixel_values")
            self._expansions[sizes] = Expansion(texts, pixels)
        return self._expansions[sizes]

    def _check(self, found: dict[str, Any]) -> None:
        """Training gives the processor only the images, so all else must follow from the tokens."""
        ids = found["input_ids"]
        types = self.token_types(ids)
        odd = [name for name in TOKEN_TYPES if name in found and (found[name] != types).any()]
        odd += [name for name in found if name not in _TEXT_INPUTS and np.shape(found[name])[:2] == ids.shape != (1, 1)]
        if odd or "text_replacement_offsets" not in found:
            message = (
                f"this model's images cannot be trained on: it needs {', '.join(odd) or 'its own way to place them'}"
            )
            raise refuse("processor", message, "choose a model that reads images as tokens, such as Qwen-VL or Gemma 3")

    def token_types(self, ids: Any) -> Any:
        return np.isin(ids, [each for each in self.own.image_token_ids if each is not None]).astype(np.int64)

    def inputs(self, rows: Sequence[Sequence[bytes]], input_ids: NDArray[Any]) -> dict[str, NDArray[Any]]:
        found = self._run([[open_image(data) for data in images] for images in rows])
        inputs = {name: np.asarray(value) for name, value in found.items() if name not in _TEXT_INPUTS}
        return inputs | {name: self.token_types(input_ids) for name in TOKEN_TYPES if name in found}


def beginning(ids: list[int], count: int) -> list[int]:
    """The first tokens of a sequence, with those of its images that are among them."""
    if not isinstance(ids, ImageTokens):
        return ids[:count]
    processor = load_processor(ids.processor)
    images = ids.images
    if behind := processor.token_types(ids[count:]).sum():
        texts = processor.expand(list(map(open_image, images))).texts
        sizes = [processor.token_types(processor.own.tokenizer.encode(text)).sum() for text in reversed(texts)]
        images = images[: len(images) - int((np.cumsum(sizes) <= behind).sum())]
    return ImageTokens(ids[:count], images, ids.processor) if images else ids[:count]


def image_arrays(sequences: Sequence[Any], input_ids: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """What the model takes for the images that these token sequences bring. `input_ids` is their padded array."""
    rows = [each for each in sequences if isinstance(each, ImageTokens)]
    return load_processor(rows[0].processor).inputs([row.images for row in rows], input_ids) if rows else {}


def image_inputs(sequences: Sequence[Any], input_ids: "Tensor") -> dict[str, "Tensor"]:
    """Like `image_arrays`, as tensors beside `input_ids`."""
    import torch

    arrays = image_arrays(sequences, input_ids.cpu().numpy())
    return {name: torch.as_tensor(values, device=input_ids.device) for name, values in arrays.items()}


@lru_cache(maxsize=2)
def load_processor(folder: Path) -> ImageProcessor:
    """Loads it from a folder with its settings and the tokenizer."""
    import transformers

    files = read_settings(folder)
    try:
        settings = (*files.values(), read_json(folder / "tokenizer_config.json"))
        name = next((each["processor_class"] for each in settings if each.get("processor_class")), None)
        if not (files and name):
            raise ValueError("its files name no processor")
        own = getattr(transformers, name)
        # Its part for videos cannot even be built without torchvision, so it is left out.
        kind: Any = type(name, (own,), {"check_argument_for_proper_class": lambda *_: None})
        parts = {
            "tokenizer": transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False),
            "image_processor": transformers.AutoImageProcessor.from_pretrained(
                folder, backend="pil", trust_remote_code=False
            ),
        }
        others = dict.fromkeys(kind.get_attributes())
        return ImageProcessor(kind.from_dict(files.get(PROCESSOR, {}) | others | parts))
    except Exception as failure:  # Each model's processor has errors of its own.
        raise _unusable(failure) from None
