"""The size at which a model sees an image: each family's rule, and `set_image_size`, which bounds it.

The bounds are written into the image processor's own settings wherever possible, so they are saved with it.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias, TypeVar

from PIL.Image import Resampling
from transformers import BaseImageProcessor, ProcessorMixin
from transformers.image_processing_utils import select_best_resolution

from fastmm.data.options import as_keywords
from fastmm.media.sizes import Bounds, Size
from fastmm.utils.hf_compat import Processor
from fastmm.utils.logging import warn_once

Settings: TypeAlias = dict[str, Any]  # attributes of an image or video processor
Component = TypeVar("Component")  # a processor, or its image or video processor

UNBOUNDED = Bounds()

# An attribute of the image processor: the "bounds" that were asked for, and the "original" settings that they replaced.
_RECORD = "fastmm_image_size"


class Sizing:
    """How an image processor sizes images. This base class serves unknown ones: fastmm scales their images first."""

    families: tuple[str, ...] = ()  # the image processors' class names, without "ImageProcessor" and the backend
    native_bounds: tuple[str, ...] = ()  # the bounds that the processor's own settings can express
    least_pixels: float = 1  # the smallest area at which the model sees an image
    most_pixels: float = math.inf  # the largest, under the current settings
    can_skip_resize = False  # `do_resize=False` works for images that already have their `seen` size

    def __init__(self, processor: ProcessorMixin) -> None:
        self.image_processor: BaseImageProcessor = processor.image_processor
        resample = getattr(self.image_processor, "resample", None)  # the filter with which the processor scales
        self.resample = Resampling(resample) if isinstance(resample, int) else Resampling.BICUBIC
        # The bounds that the processor's settings cannot express. fastmm scales images to these first.
        asked = getattr(self.image_processor, _RECORD, {}).get("bounds", {})
        self.remaining = Bounds(**{name: value for name, value in asked.items() if name not in self.native_bounds})

    def seen(self, size: Size, bounds: Bounds = UNBOUNDED) -> Size:
        """Return the size that an image is scaled to, before any crop or padding. Its tokens follow from that."""
        return bounds.scaled(size)

    def settings(self, bounds: Bounds) -> Settings:
        """Return the settings under which the processor keeps to `bounds`."""
        return {}

    def no_resize_settings(self, sizes: Sequence[Size]) -> Settings:
        """Return the settings under which the processor does not scale images that have their `seen` sizes."""
        return {"do_resize": False} if self.can_skip_resize else {}


class FixedSize(Sizing):
    """CLIP and SigLIP, as in LLaVA, Gemma 3 and PaliGemma: every image has the encoder's one size."""

    families = ("CLIP", "Siglip", "Llava", "Gemma3")
    native_bounds = ("min_pixels", "max_pixels")

    def __init__(self, processor: ProcessorMixin) -> None:
        super().__init__(processor)
        size = self.image_processor.size
        self.shortest_edge = size.get("shortest_edge")
        self.size = (size.get("width") or self.shortest_edge, size.get("height") or self.shortest_edge)
        self.least_pixels = self.most_pixels = math.prod(self.size)

    def seen(self, size: Size, bounds: Bounds = UNBOUNDED) -> Size:
        if not self.shortest_edge:
            return self.size
        return size[0] * self.shortest_edge // min(size), size[1] * self.shortest_edge // min(size)


class ByArea(Sizing):
    """Qwen: an image keeps its own size, within a minimum and a maximum area."""

    families = ("Qwen2VL",)
    native_bounds = ("min_pixels", "max_pixels")
    can_skip_resize = True

    def __init__(self, processor: ProcessorMixin) -> None:
        super().__init__(processor)
        images = self.image_processor
        self.token_side = images.patch_size * images.merge_size
        self.least_pixels = self.token_side**2
        # Where a release has these two attributes, they override `size`.
        self.min_pixels = getattr(images, "min_pixels", None) or images.size["shortest_edge"]
        self.most_pixels = getattr(images, "max_pixels", None) or images.size["longest_edge"]

    def seen(self, size: Size, bounds: Bounds = UNBOUNDED) -> Size:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        height, width = smart_resize(size[1], size[0], self.token_side, *self._areas(bounds))
        return width, height

    def settings(self, bounds: Bounds) -> Settings:
        return area_settings(self.image_processor, *self._areas(bounds))

    def _areas(self, bounds: Bounds) -> tuple[int, int]:
        least = bounds.min_pixels or self.min_pixels
        most = bounds.max_pixels or max(int(self.most_pixels), bounds.min_pixels or 0)
        if bounds.max_pixels and least > most:
            least = min(most, self.token_side**2)
        return least, most


class ByLongestEdge(Sizing):
    """Pixtral and Mistral 3: an image keeps its own size, unless an edge is too long."""

    families = ("Pixtral",)
    native_bounds = ("max_pixels",)

    def __init__(self, processor: ProcessorMixin) -> None:
        super().__init__(processor)
        self.edge = self.image_processor.size["longest_edge"]
        self.token_side = processor.patch_size * getattr(processor, "spatial_merge_size", 1)
        self.least_pixels, self.most_pixels = self.token_side**2, self.edge**2

    def seen(self, size: Size, bounds: Bounds = UNBOUNDED) -> Size:
        width, height = Bounds(bounds.min_pixels).scaled(size)
        ratio = max(1, max(width, height) / self._edge(bounds))
        columns = math.ceil(max(1, int(width / ratio)) / self.token_side)
        rows = math.ceil(max(1, int(height / ratio)) / self.token_side)
        return columns * self.token_side, rows * self.token_side

    def settings(self, bounds: Bounds) -> Settings:
        return {"size": {"longest_edge": self._edge(bounds)}}

    def _edge(self, bounds: Bounds) -> int:
        edges = [*range(self.token_side, self.edge, self.token_side), self.edge]
        return _nearest(self.edge, {edge: edge**2 for edge in edges}, bounds)


class TilesByEdge(Sizing):
    """SmolVLM and Idefics3: every image is scaled, up or down, to one longest edge, and cut into tiles."""

    families = ("SmolVLM", "Idefics3")
    native_bounds = ("min_pixels", "max_pixels")
    can_skip_resize = True
    MAX_TILES_ALONG = 6  # the tokenizer has names for no more rows and columns

    def __init__(self, processor: ProcessorMixin) -> None:
        super().__init__(processor)
        self.edge = self.image_processor.size["longest_edge"]
        tile = self.image_processor.max_image_size["longest_edge"]
        self.areas = {}
        for edge in (*range(tile, self.MAX_TILES_ALONG * tile + 1, tile), self.edge):
            along = math.ceil(edge / tile) if self.image_processor.do_image_splitting else 1
            self.areas[edge] = (along * tile) ** 2
        self.least_pixels, self.most_pixels = tile**2, self.areas[self.edge]

    def seen(self, size: Size, bounds: Bounds = UNBOUNDED) -> Size:
        edge, aspect = _nearest(self.edge, self.areas, bounds), size[0] / size[1]
        other = int(edge / aspect) if aspect >= 1 else int(edge * aspect)
        other = max(1, other + other % 2)
        return (edge, other) if aspect >= 1 else (other, edge)

    def settings(self, bounds: Bounds) -> Settings:
        return {"size": {"longest_edge": _nearest(self.edge, self.areas, bounds)}}


class TilesByCount(Sizing):
    """InternVL: every image is stretched to the grid of tiles that is nearest its shape."""

    families = ("GotOcr2",)
    native_bounds = ("min_pixels", "max_pixels")

    def __init__(self, processor: ProcessorMixin) -> None:
        super().__init__(processor)
        self.tile = (self.image_processor.size["width"], self.image_processor.size["height"])
        self.least_pixels = math.prod(self.tile)
        self.most_pixels = self.image_processor.max_patches * self.least_pixels

    def seen(self, size: Size, bounds: Bounds = UNBOUNDED) -> Size:
        from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

        counts = self.settings(bounds)
        grid = get_optimal_tiled_canvas(size[::-1], self.tile[::-1], counts["min_patches"], counts["max_patches"])
        return grid[0] * self.tile[0], grid[1] * self.tile[1]

    def settings(self, bounds: Bounds) -> Settings:
        least, most = self.image_processor.min_patches, self.image_processor.max_patches
        areas = {count: count * math.prod(self.tile) for count in range(1, most + 1)}
        return {"min_patches": _nearest(least, areas, bounds), "max_patches": _nearest(most, areas, bounds)}

    def no_resize_settings(self, sizes: Sequence[Size]) -> Settings:
        return {"min_patches": 1, "max_patches": max(map(math.prod, sizes)) // math.prod(self.tile)}


class ByTokens(Sizing):
    """Gemma 4: every image is scaled, up or down, to fill one of five numbers of tokens."""

    families = ("Gemma4",)
    native_bounds = ("min_pixels", "max_pixels")
    can_skip_resize = True
    TOKENS = (70, 140, 280, 560, 1120)

    def __init__(self, processor: ProcessorMixin) -> None:
        super().__init__(processor)
        token_side = self.image_processor.patch_size * self.image_processor.pooling_kernel_size
        self.areas = {tokens: tokens * token_side**2 for tokens in self.TOKENS}
        self.least_pixels = min(self.areas.values())
        self.most_pixels = self.areas[self.image_processor.max_soft_tokens]

    def seen(self, size: Size, bounds: Bounds = UNBOUNDED) -> Size:
        from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size

        patch, pooling = self.image_processor.patch_size, self.image_processor.pooling_kernel_size
        patches = self.settings(bounds)["max_soft_tokens"] * pooling**2
        height, width = get_aspect_ratio_preserving_size(size[1], size[0], patch, patches, pooling)
        return width, height

    def settings(self, bounds: Bounds) -> Settings:
        return {"max_soft_tokens": _nearest(self.image_processor.max_soft_tokens, self.areas, bounds)}


class ByCanvas(Sizing):
    """LLaVA-NeXT and Llama 3.2 Vision: an image goes on the smallest canvas of tiles that holds it.

    The model must agree with the processor on the list of canvases, so that list cannot express a bound.
    """

    families = ("LlavaNext", "LlavaOnevision", "Mllama")

    def __init__(self, processor: ProcessorMixin) -> None:
        super().__init__(processor)
        images = self.image_processor
        self.canvases: list[Sequence[int]] = list(getattr(images, "image_grid_pinpoints", ()))  # (height, width)
        tiles = getattr(images, "max_image_tiles", 0)
        for rows in range(1, tiles + 1):
            for columns in range(1, tiles // rows + 1):
                self.canvases.append((rows * images.size["height"], columns * images.size["width"]))
        self.least_pixels = min(map(math.prod, self.canvases))
        self.most_pixels = max(map(math.prod, self.canvases))

    def seen(self, size: Size, bounds: Bounds = UNBOUNDED) -> Size:
        width, height = Bounds(bounds.min_pixels).scaled(size)
        most = max(self.least_pixels, bounds.max_pixels or math.inf)
        allowed = [canvas for canvas in self.canvases if math.prod(canvas) <= most]
        canvas_height, canvas_width = select_best_resolution((height, width), allowed)
        fitted_width = min(width, canvas_width, width * canvas_height // height)
        fitted_height = min(height, canvas_height, height * canvas_width // width)
        return max(1, fitted_width), max(1, fitted_height)


def _nearest(current: int, areas: dict[int, int], bounds: Bounds) -> int:
    """Return the value of a setting that is nearest to `current` within the bounds. `areas` maps values to pixels."""
    if bounds.min_pixels and areas[current] < bounds.min_pixels:
        large_enough = [value for value, area in areas.items() if area >= bounds.min_pixels]
        current = min(large_enough, default=max(areas))
    if bounds.max_pixels and areas[current] > bounds.max_pixels:
        small_enough = [value for value, area in areas.items() if area <= bounds.max_pixels]
        current = max(small_enough, default=min(areas))
    return current


def sizing_of(processor: ProcessorMixin) -> Sizing:
    """Return the rule of the processor's family, under the settings that it has now."""
    images = processor.image_processor
    family = type(images).__name__.partition("ImageProcessor")[0]
    rule = next((rule for rule in Sizing.__subclasses__() if family in rule.families), None)
    if rule is None or not images.do_resize:
        return Sizing(processor)
    if rule in (ByLongestEdge, TilesByEdge) and not images.size.get("longest_edge"):  # it was given a height and width
        return Sizing(processor)
    return rule(processor)


def set_image_size(processor: Processor, min_pixels: int | None = None, max_pixels: int | None = None) -> None:
    """Bound the pixels that the model sees of each image. A bound that is None stays as it is."""
    given: dict[str, int] = {}
    for name, value in (("min_pixels", min_pixels), ("max_pixels", max_pixels)):
        if value is None:
            continue
        if isinstance(value, bool) or not isinstance(value, Real) or not 1 <= value < math.inf:
            raise ValueError(f"{name}={value!r} must be a number of pixels, such as 512 * 512.")
        given[name] = int(value)
    if not given:
        return
    if given.get("min_pixels", 0) > given.get("max_pixels", math.inf):
        raise ValueError(f"min_pixels={min_pixels} is above max_pixels={max_pixels}. Lower it, or leave it out.")
    images = getattr(processor, "image_processor", None)
    if images is None:
        warn_once(f"{as_keywords(given)} has no effect: {type(processor).__name__} takes no images.")
        return

    record = getattr(images, _RECORD, {"bounds": {}, "original": {}})
    asked = {**record["bounds"], **given}
    if asked.get("min_pixels", 0) > asked.get("max_pixels", math.inf):
        asked = given
    apply_settings(images, record["original"])  # so that a later bound can be looser than an earlier one
    settings = sizing_of(processor).settings(Bounds(**asked))
    original = {name: as_json(getattr(images, name)) for name in settings}
    apply_settings(images, settings)
    setattr(images, _RECORD, {"bounds": asked, "original": original})
    _warn_of_unmet_bounds(sizing_of(processor), given)


def has_image_bounds(processor: ProcessorMixin) -> bool:
    """Return whether `set_image_size` has changed how the processor sizes images."""
    return hasattr(processor.image_processor, _RECORD)


def apply_settings(component: object, settings: Settings) -> None:
    """Replace attributes of a processor, or of its image or video processor."""
    for name, value in settings.items():
        if isinstance(value, Mapping):  # `size` is a dict in some releases, and a SizeDict in others
            value = type(getattr(component, name))(**value)
        setattr(component, name, value)


def copy_with(component: Component, **settings: object) -> Component:
    """Return a shallow copy with these attributes replaced. The original is shared between threads, so it stays."""
    changed = copy.copy(component)
    apply_settings(changed, settings)
    return changed


def area_settings(component: BaseImageProcessor, least: float, most: float) -> Settings:
    """Return the settings that bound the area in an image or video processor of Qwen's kind."""
    settings: Settings = {"size": {"shortest_edge": int(least), "longest_edge": int(most)}}
    for name, value in (("min_pixels", least), ("max_pixels", most)):
        if getattr(component, name, None):  # where a release has these attributes, they override `size`
            settings[name] = int(value)
    return settings


def as_json(setting: Any) -> Any:
    """Return the value of a processor's attribute as it is saved."""
    return setting if setting is None or isinstance(setting, Real) else dict(setting)


def _warn_of_unmet_bounds(sizing: Sizing, given: Mapping[str, int]) -> None:
    if given.get("max_pixels", math.inf) < sizing.least_pixels:
        warn_once(
            f"max_pixels={given['max_pixels']} cannot be met: this model sees an image at no fewer than "
            f"{sizing.least_pixels} pixels, and is set to that."
        )
    if given.get("min_pixels", 0) > sizing.most_pixels:
        warn_once(
            f"min_pixels={given['min_pixels']} cannot be met: this model sees an image at no more than "
            f"{sizing.most_pixels} pixels, and is set to that."
        )
    beforehand = {name: value for name, value in given.items() if name not in sizing.native_bounds}
    if beforehand:
        warn_once(
            f"{type(sizing.image_processor).__name__} has no setting that fastmm can use for "
            f"{as_keywords(beforehand)}, so fastmm scales each row's images first. Scale them yourself wherever you "
            "call the processor directly."
        )
