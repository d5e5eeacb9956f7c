"""What a user asks of one image, however they ask. Importing this does not import torch."""

import re
import secrets
from collections.abc import Collection
from functools import partial
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ...errors import InputError
from ...inputs import hires
from ...inputs.choices import may_have_choices
from ...inputs.control_modes import CONTROL_MODES, NO_MODE, mode_name
from ...inputs.limits import MAX_BLUR, MAX_REFERENCES, MAX_STEPS, MULTIPLE, check_size
from ...inputs.lora_spec import check_strength
from ...sampling.samplers import (
    CONVENTIONS,
    SAMPLERS,
    SCHEDULES,
    check_convention,
    read_method,
    read_schedule,
)
from .lora_tags import LORA_TAG, Strength, once_each, read_list, read_tag
from .options import CONTROL, IMAGE, INPUT, MASK, Option, option_of
from .pictures import Picture, decode_with_mask

MAX_PROMPT = 6000  # characters
MAX_LORAS = 8  # chosen by name, in one image
MAX_ADAPTERS = 8  # ControlNets in one image, and likewise IP-Adapters and each one's pictures
HIRES = ("hires_scale", "hires_size", "hires_steps", "hires_strength", "hires_upscaler")
SEEDS = 2**64
GUIDANCE = (
    "By default 7.5 for SD, and 5 for SDXL, but 7.5 to inpaint without a ControlNet. "
    "Other families have their own, or none if distilled. Give 0 for SDXL Turbo."
)


class SettingError(InputError):
    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


def explain(error: ValidationError) -> SettingError:
    """The first fault, in one line that does not repeat the value: it may be a private prompt."""
    fault = error.errors()[0]
    field = str(fault["loc"][0])[:60] if fault["loc"] else None
    if fault["type"] == "value_error":
        return SettingError(str(fault["ctx"]["error"]), field)
    return SettingError(f"{field}: {fault['msg']}." if field else f"{fault['msg']}.", field)


def parse_size(text: str) -> tuple[int, int]:
    return check_size(*_sides(text))


def _sides(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,6})(?:\s*[x×*х]\s*(\d{1,6}))?", text.strip().lower())
    if not match:
        raise InputError(f"The size must be WIDTHxHEIGHT, such as 1024x1024, not {text[:40]!r}.")
    return int(match[1]), int(match[2] or match[1])


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"Give a number, not {str(value).lower()}.")
    return value


def _read_each(value: Any) -> Any:
    """One value, or text such as `depth, pose` or `0,8; 1`, where a semicolon leaves commas to numbers."""
    if not isinstance(value, str):
        return value if isinstance(value, list | tuple) else [value]
    items = [item.strip() for item in value.split(";" if ";" in value else ",") if item.strip()]
    return [item.replace(",", ".") if re.fullmatch(r"-?\d*,\d+", item) else item for item in items]


NUMBER = BeforeValidator(_refuse_boolean)  # it goes after the bounds, or the JSON schema would lack them
Real = Annotated[float, NUMBER]
Share = Annotated[float, Field(ge=0, le=1), NUMBER]
Repainted = Annotated[float | None, Field(gt=0, le=1), NUMBER]  # the share of a picture's steps that run
Scale = Annotated[float | None, Field(ge=0, le=100), NUMBER]  # of guidance
Seed = Annotated[int | None, Field(ge=-1, lt=SEEDS), NUMBER, AfterValidator(lambda x: None if x == -1 else x)]
Name = Annotated[str, Field(min_length=1, max_length=255)]
T = TypeVar("T")
EACH = BeforeValidator(_read_each)
Each = Annotated[tuple[T, ...], Field(max_length=MAX_ADAPTERS), EACH]  # of the ControlNets or IP-Adapters
_image, _control = partial(Option, IMAGE), partial(Option, CONTROL, needs="controlnets")
_picture = partial(Option, read=Picture, exists=True, dir_okay=False)


def _one_of(names: Collection[str]) -> tuple[Any, ...]:
    """For a name that a validator also reads in other tools' spellings."""
    return Field(max_length=60, examples=list(names)), _image(f"{', '.join(names)}. By default the model's.")


def _convention(name: str, question: str) -> tuple[Any, ...]:
    values = CONVENTIONS[name]
    return Field(json_schema_extra={"enum": list(values)}), _image(f"{question}: {', '.join(values)}.")


class Settings(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True):
    """What is None is left to the model, or to chance. Batch digests hold these names and their order."""

    prompt: str = Field(default="", max_length=MAX_PROMPT)
    negative_prompt: Annotated[
        str, Field(max_length=MAX_PROMPT), _image("What to avoid.", "--negative-prompt", "--negative")
    ] = ""
    size: Annotated[
        str | None,
        Field(examples=["1024x1024"]),
        _image("WIDTHxHEIGHT in multiples of 8. By default the input image's, or the model's."),
    ] = None
    steps: Annotated[
        int | None, Field(ge=1, le=MAX_STEPS), NUMBER, _image("By default the model's: 30 for SD and SDXL.")
    ] = None
    guidance: Annotated[Scale, _image(GUIDANCE, "--guidance", "--cfg")] = None
    guidance_rescale: Annotated[Share, _image("About 0.7 suits v-prediction models.")] = 0.0
    true_cfg_scale: Annotated[
        Scale,
        _image("For FLUX.1: above 1, guidance by the negative prompt, at twice the time.", "--true-cfg"),
    ] = None
    skip_upsampler: Annotated[
        bool, _image("For FLUX.3: the prompt is a full caption, to be used as it is.", "--skip-upsampler")
    ] = False
    sampler: Annotated[str | None, *_one_of(SAMPLERS)] = None
    seed: Annotated[Seed, _image("The same seed, the same image. -1 is random.")] = None
    clip_skip: Annotated[
        int | None, Field(ge=1, le=12), NUMBER, _image("2 is the penultimate layer, which SDXL always uses.")
    ] = None
    loras: dict[str, Real] = Field(default={}, description="Strengths by name.")
    schedule: Annotated[str | None, *_one_of(SCHEDULES)] = None
    eta: Annotated[
        float | None, Field(ge=0, le=1), NUMBER, _image("How much noise a sampler adds at each step.")
    ] = None
    spacing: Annotated[str, *_convention("spacing", "Whose steps")] = "model"
    noise: Annotated[str, *_convention("noise", "Whose noise a seed gives")] = "diffusers"
    word_weights: Annotated[str, *_convention("word_weights", "How (word:1.3) acts")] = "plain"
    ensd: Annotated[
        int, Field(gt=-SEEDS, lt=SEEDS), NUMBER, _image("The web UI's eta noise seed delta, for its noise.")
    ] = 0
    variation_seed: Annotated[Seed, _image("Its noise is mixed in. -1 is random.")] = None
    variation_strength: Annotated[Share, _image("About 0.1 varies a seed's image a little.")] = 0.0

    # Any of these asks for hires fix. As in the web UI, 0 stands for unset.
    hires_scale: Annotated[
        float | None,
        Field(ge=0, le=hires.MAX_SCALE),
        NUMBER,
        _image("Hires fix: redraw it this much larger. By default 2."),
    ] = None
    hires_size: Annotated[
        str | None,
        Field(examples=["1536x1536"]),
        _image("Hires fix: or at WIDTHxHEIGHT. A side of 0 keeps the shape."),
    ] = None
    hires_steps: Annotated[
        int | None,
        Field(ge=0, le=MAX_STEPS),
        NUMBER,
        _image("Hires fix: the steps that run. By default the first pass's."),
    ] = None
    hires_strength: Annotated[
        Repainted, _image(f"Hires fix: how much changes. By default {hires.STRENGTH}.")
    ] = None
    hires_upscaler: Annotated[
        Name | None,
        _image(
            "Hires fix: latent (the default) or its variants, lanczos, nearest, or a name in --upscaler-dir."
        ),
    ] = None

    image: Annotated[Picture | None, _picture(INPUT, "What to start from.", "--image", "-i")] = None
    strength: Annotated[
        Repainted,
        Option(
            INPUT,
            "1 repaints fully. By default 0.75, or 1 with a mask. Without it, a model that can edit does.",
        ),
    ] = None
    reference_image: Annotated[
        tuple[Picture, ...],
        Field(max_length=MAX_REFERENCES),
        EACH,
        _picture(INPUT, "For editing: another picture to draw from. May be repeated.", "--reference"),
    ] = ()
    mask: Annotated[Picture | None, _picture(MASK, "White where to repaint.")] = None
    padding_mask_crop: Annotated[
        int | None, Field(ge=0), NUMBER, Option(MASK, "Repaint only the mask and N pixels around, enlarged.")
    ] = None
    mask_blur: Annotated[
        int, Field(ge=0, le=MAX_BLUR), NUMBER, Option(MASK, "Fade the repainted part outwards, in pixels.")
    ] = 0

    # One for each ControlNet or IP-Adapter. A single number holds for all.
    control_image: Annotated[Each[Picture], _picture(CONTROL, "Its edge map, depth map or pose.")] = ()
    control_scale: Annotated[Each[Real], _control("Its strength.")] = ()
    control_start: Annotated[Each[Share], _control("The share of the steps before it acts.")] = ()
    control_end: Annotated[Each[Share], _control("The share after which it stops.")] = ()
    control_mode: Annotated[
        Each[str], _control(f"For a Union model: {', '.join(CONTROL_MODES)}; else {NO_MODE}.")
    ] = ()
    guess_mode: Annotated[bool, _control("Steer the prompt's side alone, and gently.", "--guess-mode")] = (
        False
    )
    controlnets: Annotated[Each[Name], Field(description="Names in the ControlNet folder.")] = ()
    ip_adapter_image: Annotated[Each[Picture], _picture(CONTROL, "A picture that acts as a prompt.")] = ()
    ip_adapter_scale: Annotated[Each[Real], Option(CONTROL, "By default 1.", needs="ip_adapters")] = ()
    ip_adapters: Annotated[Each[Name], Field(description="Names in the IP-Adapter folder.")] = ()

    max_loras: ClassVar[float] = MAX_LORAS
    _text: str
    _all_loras: dict[str, Strength]

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        return {k: v for k, v in values.items() if v is not None} if isinstance(values, dict) else values

    @field_validator("size", mode="before")
    @classmethod
    def _read_size(cls, size: Any) -> str | None:
        return None if size == "auto" else "{}x{}".format(*parse_size(str(size)))

    @field_validator("true_cfg_scale")
    @classmethod
    def _read_true_cfg(cls, scale: float) -> float | None:
        return scale if scale > 1 else None

    @field_validator("sampler")
    @classmethod
    def _read_sampler(cls, name: str) -> str:
        """Also as other tools spell them: `DPM++ 2M Karras`, `euler_ancestral`."""
        return str(read_method(name))

    @field_validator("schedule")
    @classmethod
    def _read_schedule(cls, name: str, others: ValidationInfo) -> str | None:
        if sampler := others.data.get("sampler"):
            read_method(sampler, name)
        return read_schedule(name)

    @field_validator(*CONVENTIONS)
    @classmethod
    def _read_convention(cls, value: str, field: ValidationInfo) -> str:
        return check_convention(str(field.field_name), value.strip().lower())

    @field_validator("hires_scale", "hires_steps")
    @classmethod
    def _read_zero(cls, value: float, field: ValidationInfo) -> float | None:
        if 0 < value < 1:
            raise ValueError(f"{field.field_name} must be at least 1.")
        return value or None

    @field_validator("hires_size", mode="before")
    @classmethod
    def _read_hires_size(cls, size: Any, others: ValidationInfo) -> str | None:
        if not any(sides := _sides(str(size))):
            return None
        check_size(*(side or MULTIPLE for side in sides))
        if others.data.get("hires_scale"):
            raise ValueError("Give hires_scale or hires_size, not both.")
        return "{}x{}".format(*sides)

    @field_validator("hires_upscaler")
    @classmethod
    def _read_upscaler(cls, name: str, others: ValidationInfo) -> str | None:
        """The web UI's "None" is Lanczos, but by itself it asks for nothing."""
        if name.lower() == "none" and not any(others.data.get(other) for other in HIRES):
            return None
        return hires.built_in_upscaler(name) or name

    @field_validator("control_scale", "control_start", "control_end", "ip_adapter_scale", mode="before")
    @classmethod
    def _read_decimal_comma(cls, value: Any, field: ValidationInfo) -> Any:
        if not (isinstance(value, str) and re.fullmatch(r"-?\d{1,9},\d{1,20}", value.strip())):
            return value
        one, two = value.strip().replace(",", "."), value.strip().replace(",", "; ")
        if len(field.data.get(f"{str(field.field_name).rpartition('_')[0]}_image", ())) > 1:
            raise ValueError(f"{field.field_name} could be one number or two. Write {one} or {two}.")
        return one

    @field_validator("control_mode", mode="before")
    @classmethod
    def _read_modes(cls, modes: Any) -> list[str]:
        return list(map(mode_name, _read_each(modes)))

    @field_validator("loras", mode="before")
    @classmethod
    def _read_loras(cls, loras: Any) -> Any:
        is_text = isinstance(loras, str | list) and all(isinstance(item, str) for item in loras)
        return read_list(loras) if is_text else loras

    @model_validator(mode="after")
    def _read_tags(self) -> Self:
        if LORA_TAG.search(self.negative_prompt):
            raise ValueError("A <lora:...> tag belongs in the prompt, not in the negative prompt.")
        try:
            loras = self.check_tags()
        except InputError:
            if not may_have_choices(self.prompt):  # which may mend it, as in <lora:ink:{0.5|1}>
                raise
            loras = {}
        self._text, self._all_loras = LORA_TAG.sub("", self.prompt).strip(), loras  # type: ignore[misc]
        for strength in self.loras.values():
            check_strength(strength)
        return self

    def check_tags(self) -> dict[str, Strength]:
        """Returns `all_loras`."""
        loras = [*self.loras.items(), *map(read_tag, LORA_TAG.findall(self.prompt))]
        if len(loras) > self.max_loras:
            raise InputError(f"An image can use at most {MAX_LORAS} LoRAs.")
        return once_each(sorted(loras, key=lambda lora: lora[0]))

    @property
    def text(self) -> str:
        """What the text encoders read: the prompt without its LoRA tags."""
        return self._text

    @property
    def all_loras(self) -> dict[str, Strength]:
        """`loras` and the prompt's tags, in an order that does not depend on the user's."""
        return self._all_loras

    @property
    def dimensions(self) -> tuple[int, int] | None:
        return parse_size(self.size) if self.size else None

    @property
    def hires_sides(self) -> tuple[int, int]:
        """0 where it is not given."""
        return _sides(self.hires_size or "0")

    @property
    def reference_count(self) -> int:
        """Once the model has chosen a strength, an image without one is a reference too."""
        return len(self.reference_image) + bool(self.image and self.strength is None and not self.mask)

    @property
    def pictures(self) -> list[tuple[str, Picture]]:
        """Each with the name of its field."""
        items = ((name, x) for name, value in self for x in (value if isinstance(value, tuple) else [value]))
        return [(name, item) for name, item in items if isinstance(item, Picture)]

    @classmethod
    def parse(cls, /, **values: Any) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise explain(error) from None

    def replace(self, /, **changes: Any) -> Self:
        """A checked copy. A new schedule takes the old one's place, whether either is in a sampler's name."""
        # Validating the defaults again would take most of the time, for each of a job's rows.
        values = {name: value for name, value in vars(self).items() if value is not _DEFAULTS[name]}
        sampler = changes.get("sampler")
        if self.sampler and changes.get("schedule") is not None:
            values["sampler"] = read_method(self.sampler).sampler
        if self.schedule and sampler and self.parse(sampler=sampler).sampler not in SAMPLERS:
            values["schedule"] = None
        if changes.get("hires_scale") or changes.get("hires_size"):  # either takes the other's place
            values |= {"hires_scale": None, "hires_size": None}
        if changes.get("hires_scale") in (0, "0") and not any(map(changes.get, HIRES[1:])):
            values |= dict.fromkeys(HIRES)  # or an earlier hires_strength would keep it on
        return self.parse(**values | changes)

    def series(self, count: int) -> list["Settings"]:
        """Settings for `count` images with consecutive seeds, from a random one if none is given.

        Variations share their seed, and their variation seeds are consecutive.
        """
        names = ["seed", "variation_seed"] if self.variation_strength else ["seed"]
        seeds = {
            name: secrets.randbits(32) if (own := getattr(self, name)) is None else own for name in names
        }
        counted = names[-1]
        return [self.model_copy(update=seeds | {counted: (seeds[counted] + i) % SEEDS}) for i in range(count)]

    def decoded(self) -> "Settings":
        """With its pictures read. This needs no model."""
        image, mask = (
            decode_with_mask(self.image, self.mask, self.strength) if self.image else (None, self.mask)
        )
        pictures = {
            name: tuple(picture.decoded() for picture in getattr(self, name))
            for name in ("reference_image", "control_image", "ip_adapter_image")
        }
        return self.model_copy(update=pictures | {"image": image, "mask": mask})


_DEFAULTS = {name: field.default for name, field in Settings.model_fields.items()}
# The settings that need no picture. Each is a field of an HTTP request, and a column of a batch file.
PLAIN = tuple(
    name
    for name, field in Settings.model_fields.items()
    if name in ("prompt", "loras") or getattr(option_of(field.rebuild_annotation()), "group", None) == IMAGE
)
