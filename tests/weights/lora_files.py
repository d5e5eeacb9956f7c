"""LoRAs written by PEFT, diffusers and LyCORIS."""

import copy

import torch
from diffusers.utils import convert_state_dict_to_diffusers, convert_state_dict_to_kohya
from peft import LoraConfig, get_peft_model_state_dict

ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
UNET = [*ATTENTION, "ff.net.0.proj", "ff.net.2", "proj_in", "proj_out"]
CONVOLUTIONS = ["conv1", "conv2", "conv_shortcut", "conv", "time_emb_proj"]
TEXT = ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]
TARGETS = {"unet": UNET + CONVOLUTIONS, "text_encoder": TEXT, "text_encoder_2": TEXT}


@torch.no_grad()
def perturb(parameters, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        parameter += 0.05 * torch.randn(parameter.shape, generator=generator)


def with_peft(pipe, seed=0, targets=TARGETS, **settings):
    """A copy of a diffusers pipeline with a random PEFT adapter, as if just trained."""
    pipe = copy.deepcopy(pipe)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        for name, modules in targets.items():
            model = getattr(pipe, name)
            model.add_adapter(LoraConfig(**{"r": 4, "lora_alpha": 4, "target_modules": modules} | settings))
            perturb([p for key, p in model.named_parameters() if "lora_" in key], seed)
    return pipe


def adapted(pipe):
    return {name: model for name in TARGETS if hasattr(model := getattr(pipe, name, None), "peft_config")}


def peft_state(pipe):
    states = {name: get_peft_model_state_dict(model) for name, model in adapted(pipe).items()}
    return {f"{name}.{key}": value for name, state in states.items() for key, value in state.items()}


def save_as_diffusers(pipe, folder):
    arguments = {}
    for name, model in adapted(pipe).items():
        arguments[f"{name}_lora_layers"] = get_peft_model_state_dict(model)
        arguments[f"{name}_lora_adapter_metadata"] = model.peft_config["default"].to_dict()
    pipe.save_lora_weights(folder, **arguments)
    return folder


def older_diffusers_state(pipe):
    return convert_state_dict_to_diffusers(peft_state(pipe))


def kohya_state(pipe, alpha=None):
    # Files were made under transformers 4, whose first text encoder had `text_model.` too.
    state = {
        k.replace("text_encoder.enc", "text_encoder.text_model.enc"): v for k, v in peft_state(pipe).items()
    }
    state = convert_state_dict_to_kohya(state)
    return state | {key: torch.tensor(alpha) for key in state if alpha and key.endswith(".alpha")}
