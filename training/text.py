"""The demo's tokenizers and CLIP text encoders."""

import random
import re

import torch
import torch.nn.functional as F
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor, nn
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

from training.fitting import fit
from training.scenes import COLOURS, FILLERS, OPENINGS, PHRASINGS, SCENES, SHAPES, Scene, write_caption

WIDTH = 32
POSITIONS = 77


def build_tokenizers() -> tuple[CLIPTokenizer, CLIPTokenizer]:
    """Every byte is a token, so any text tokenises; every word of the captions is one token."""
    alphabet = sorted(ByteLevel.alphabet())
    vocab = {token: index for index, token in enumerate([*alphabet, *(byte + "</w>" for byte in alphabet)])}
    merges: list = []
    for word in re.findall("[a-z]+", " ".join((*SHAPES, *COLOURS, *PHRASINGS, *OPENINGS, *FILLERS))):
        # A later merge ranks lower, so it cannot break a word that is already whole.
        while len(pieces := BPE(vocab, merges, end_of_word_suffix="</w>").tokenize(word)) > 1:
            merges.append((pieces[0].value, pieces[1].value))
            vocab.setdefault("".join(merges[-1]), len(vocab))
    vocab |= {"<|startoftext|>": len(vocab), "<|endoftext|>": len(vocab) + 1}
    # As in SDXL, only the padding differs.
    first, second = (
        CLIPTokenizer(vocab, merges, pad_token=pad, model_max_length=POSITIONS)
        for pad in ("<|endoftext|>", "!")
    )
    return first, second


def encode_facts(stated: Scene) -> list[float]:
    """One-hot shape, colour and background, padded to WIDTH; all zeros for a fact that is not stated."""
    groups = zip(stated, (SHAPES, COLOURS, COLOURS), strict=True)
    code = [float(word == option) for word, options in groups for option in options]
    return code + [0.0] * (WIDTH - len(code))


def train_text_encoders(
    tokenizers: tuple[CLIPTokenizer, CLIPTokenizer], steps: int, batch: int, device: torch.device
) -> tuple[CLIPTextModel, CLIPTextModelWithProjection]:
    """Teach both encoders to state a caption's facts at its end, so the UNet need only learn to draw."""
    configs = [
        CLIPTextConfig(
            vocab_size=len(tokenizer),
            hidden_size=WIDTH,
            intermediate_size=4 * WIDTH,
            projection_dim=WIDTH,
            num_hidden_layers=3,
            num_attention_heads=1,
            max_position_embeddings=POSITIONS,
            hidden_act=activation,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
        )
        for tokenizer, activation in zip(tokenizers, ("quick_gelu", "gelu"), strict=True)
    ]
    encoders = CLIPTextModel(configs[0]), CLIPTextModelWithProjection(configs[1])
    rng = random.Random(torch.initial_seed())

    def compute_loss(step: int) -> Tensor:
        captions, stated = zip(
            *(write_caption(scene, rng) for scene in rng.choices(SCENES, k=batch)), strict=True
        )
        facts = torch.tensor([encode_facts(scene) for scene in stated], device=device)
        losses = []
        for tokenizer, encoder in zip(tokenizers, encoders, strict=True):
            ids = tokenizer(
                list(captions), padding="max_length", truncation=True, return_tensors="pt"
            ).input_ids
            ids = ids.to(device)
            output = encoder(ids, output_hidden_states=True)
            ended = (ids == tokenizer.eos_token_id).cumsum(1) > 0
            errors = (
                (output.hidden_states[-2] - facts[:, None]).square().mean(-1)
            )  # the layer that SDXL reads
            losses.append((errors * ended).mean())
        return sum(losses) + F.mse_loss(output.text_embeds, facts)

    fit(nn.ModuleList(encoders).to(device), compute_loss, steps, rate=5e-3)
    return encoders
