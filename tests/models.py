"""Small models of many architectures, each as a function that returns the model and its arguments."""

import functools

import torch
import transformers
from torch import nn

ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
SPECIAL = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = ENCODER | SPECIAL
DECODER = TEXT | {"num_key_value_heads": 2, "use_cache": False}
VISION = ENCODER | {"image_size": 32, "patch_size": 8}
SEQUENCE_TO_SEQUENCE = SPECIAL | {"d_model": 32, "decoder_start_token_id": 1, "use_cache": False}
for side in ("encoder", "decoder"):
    SEQUENCE_TO_SEQUENCE |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}


def tokens(length=12):
    mask = torch.ones(2, length, dtype=torch.int64)
    mask[1, -3:] = 0
    return {"input_ids": torch.randint(3, 99, (2, length)), "attention_mask": mask}


def token_pairs():
    return tokens() | {"decoder_input_ids": torch.randint(3, 99, (2, 7))}


def images(size=32, batch=2):
    return {"pixel_values": torch.randn(batch, 3, size, size)}


def speech(frames=40):
    return {"input_features": torch.randn(1, 80, frames), "decoder_input_ids": torch.randint(3, 99, (1, 5))}


def configured(name, inputs, **config):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**config)), (), inputs()


def _hf(name, inputs, **config):
    return functools.partial(configured, name, inputs, **config)


def _padding():
    return torch.arange(9) >= torch.tensor([[9], [6]])


def _self_attention(**options):
    x = torch.randn(2, 9, 32)
    return nn.MultiheadAttention(32, 4, batch_first=True), (x, x, x), options


def _encoder(**options):
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, **options)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


HEADLINE = {
    "bert": _hf("BertModel", tokens, **TEXT),
    "gpt2": _hf("GPT2LMHeadModel", tokens, **DECODER),
    "t5": _hf(
        "T5ForConditionalGeneration",
        token_pairs,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=1,
        num_heads=4,
        vocab_size=99,
        use_cache=False,
    ),
    "llama": _hf("LlamaForCausalLM", tokens, **DECODER),
    "vit": _hf("ViTForImageClassification", images, **VISION),
    "resnet": _hf(
        "ResNetForImageClassification", images, embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]
    ),
    "whisper": _hf(
        "WhisperForConditionalGeneration", speech, max_source_positions=20, **SEQUENCE_TO_SEQUENCE
    ),
}

OTHERS = {
    "qwen2": _hf("Qwen2ForCausalLM", tokens, **DECODER),
    "qwen3": _hf("Qwen3ForCausalLM", tokens, **DECODER, head_dim=8),
    "mistral": _hf("MistralForCausalLM", tokens, **DECODER, sliding_window=4),
    "mixtral": _hf("MixtralForCausalLM", tokens, **DECODER, experts_implementation="batched_mm"),
    "gemma2": _hf("Gemma2ForCausalLM", tokens, **DECODER, head_dim=8),
    "phi3": _hf("Phi3ForCausalLM", tokens, **DECODER),
    "gpt_neox": _hf("GPTNeoXForCausalLM", tokens, **DECODER),
    "opt": _hf("OPTForCausalLM", tokens, **DECODER, ffn_dim=48, word_embed_proj_dim=32),
    "bloom": _hf("BloomForCausalLM", tokens, **DECODER),
    "falcon": _hf("FalconForCausalLM", tokens, **DECODER),
    "mamba": _hf("MambaForCausalLM", tokens, **DECODER, state_size=4),
    "bart": _hf("BartForConditionalGeneration", token_pairs, **SEQUENCE_TO_SEQUENCE),
    "roberta": _hf("RobertaForMaskedLM", tokens, **TEXT),
    "albert": _hf("AlbertModel", tokens, **TEXT, embedding_size=16),
    "mpnet": _hf("MPNetModel", tokens, **TEXT),
    "modernbert": _hf("ModernBertModel", tokens, **TEXT, cls_token_id=1, sep_token_id=2),
    "deberta": _hf(
        "DebertaV2Model",
        tokens,
        **TEXT,
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
    ),
    "swin": _hf(
        "SwinModel", images, image_size=32, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4
    ),
    "convnext": _hf("ConvNextModel", images, num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
    "mobilenet": _hf("MobileNetV2Model", images, depth_multiplier=0.25, initializer_range=0.3),
    "dinov2": _hf("Dinov2Model", lambda: images(48), **VISION),
    "segformer": _hf(
        "SegformerForSemanticSegmentation",
        images,
        num_encoder_blocks=2,
        depths=[1, 1],
        hidden_sizes=[8, 16],
        decoder_hidden_size=8,
    ),
    "clip": _hf(
        "CLIPModel", lambda: tokens() | images(), text_config=TEXT, vision_config=VISION, projection_dim=16
    ),
    "wav2vec2": _hf(
        "Wav2Vec2Model",
        lambda: {"input_values": torch.randn(1, 800)},
        **ENCODER,
        conv_dim=[16] * 2,
        conv_stride=[5, 2],
        conv_kernel=[10, 3],
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
    ),
}

TORCH_NN = {
    "transformer": lambda: (
        nn.Transformer(32, 4, 1, 1, 48, batch_first=True),
        (torch.randn(2, 9, 32), torch.randn(2, 5, 32)),
        {"tgt_mask": nn.Transformer.generate_square_subsequent_mask(5), "tgt_is_causal": True},
    ),
    "padded_encoder": lambda: (_encoder(), (torch.randn(2, 9, 32),), {"src_key_padding_mask": _padding()}),
    "pre_norm_encoder": lambda: (_encoder(norm_first=True, activation="gelu"), (torch.randn(2, 9, 32),), {}),
    "attention": lambda: _self_attention(need_weights=False),
    "attention_weights": lambda: _self_attention(key_padding_mask=_padding()),
    "lstm": lambda: (nn.LSTM(8, 16, 2, bidirectional=True), (torch.randn(4, 2, 8),), {}),
    "gru": lambda: (nn.GRU(8, 16, batch_first=True), (torch.randn(2, 4, 8),), {}),
    "lstm_cell": lambda: (nn.LSTMCell(8, 16), (torch.randn(2, 8),), {}),
}
