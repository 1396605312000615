"""Tiny Hugging Face models of the common architectures, each with one batch of inputs."""

import torch
import transformers

LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = {**LAYERS, "vocab_size": 32, "max_position_embeddings": 16}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 31}
VISION = {**LAYERS, "image_size": 8, "patch_size": 4}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def _text():
    ids = torch.randint(3, 30, (2, 8))
    ids[:, 5] = SPECIAL["eos_token_id"]
    return {"input_ids": ids, "attention_mask": (torch.arange(8) < torch.tensor([[8], [6]])).long()}


def _pixels():
    return {"pixel_values": torch.randn(2, 3, 8, 8)}


def _two_towers(model, config):
    towers = config(text_config=TEXT | SPECIAL, vision_config=VISION)
    return model(towers), {**_text(), **_pixels(), "return_loss": True}


def clip():
    return _two_towers(transformers.CLIPModel, transformers.CLIPConfig)


def siglip():
    return _two_towers(transformers.SiglipModel, transformers.SiglipConfig)


def vit_mae():
    decoder = {f"decoder_{name}": size for name, size in LAYERS.items()}
    model = transformers.ViTMAEForPreTraining(
        transformers.ViTMAEConfig(**VISION, **decoder, mask_ratio=0.5)
    )
    return model, {**_pixels(), "noise": torch.rand(2, 4)}


def bert_for_questions():
    model = transformers.BertForQuestionAnswering(transformers.BertConfig(**TEXT, **NO_DROPOUT))
    spans = {"start_positions": torch.randint(3, (2,)), "end_positions": torch.tensor([4, 99])}
    return model, {**_text(), **spans}


def _deberta(model, config, **settings):
    settings |= {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "num_labels": 3}
    model = model(config(**TEXT, **NO_DROPOUT, **settings, pooler_hidden_size=16))
    return model, {**_text(), "labels": torch.randint(3, (2,))}


def deberta():
    return _deberta(transformers.DebertaForSequenceClassification, transformers.DebertaConfig)


def deberta_v2():
    model, config = transformers.DebertaV2ForSequenceClassification, transformers.DebertaV2Config
    return _deberta(model, config, position_buckets=4)


def wav2vec2():
    dropouts = ("hidden_dropout", "attention_dropout", "activation_dropout", "final_dropout")
    config = transformers.Wav2Vec2Config(
        **LAYERS,
        **dict.fromkeys((*dropouts, "layerdrop", "mask_time_prob"), 0.0),
        conv_dim=(8,),
        conv_stride=(4,),
        conv_kernel=(4,),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    )
    labels = torch.randint(1, 30, (2, 4))
    labels[1, 2:] = -100
    heard = (torch.arange(64) < torch.tensor([[64], [48]])).long()
    inputs = {"input_values": torch.randn(2, 64), "attention_mask": heard, "labels": labels}
    return transformers.Wav2Vec2ForCTC(config), inputs


def llava():
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION),
        text_config=transformers.LlamaConfig(**TEXT, use_cache=False),
        image_token_index=2,
        image_seq_length=4,
        vision_feature_layer=-1,
    )
    text = _text()
    text["input_ids"][:, 1:5] = config.image_token_id
    inputs = {**text, **_pixels(), "labels": text["input_ids"].clone()}
    return transformers.LlavaForConditionalGeneration(config), inputs


def mixtral():
    experts = {"num_local_experts": 4, "output_router_logits": True}
    config = transformers.MixtralConfig(**TEXT, **experts, num_key_value_heads=2, use_cache=False)
    text = _text()
    return transformers.MixtralForCausalLM(config), {**text, "labels": text["input_ids"].clone()}


CASES = {
    case.__name__: case
    for case in (
        *(clip, siglip, vit_mae, bert_for_questions, deberta, deberta_v2),
        *(wav2vec2, llava, mixtral),
    )
}
