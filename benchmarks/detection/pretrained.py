"""DistilBERT from the Hugging Face hub, which learns to tell Python's manual from scikit-learn's."""

import functools
from pydoc_data.topics import topics

import torch
from sklearn import ensemble
from torch import nn

NAME = "distilbert/distilbert-base-uncased"
TOKENS, ROWS = 10, 400


@functools.cache
def sentences():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(NAME)
    texts = " ".join(topics.values()), " ".join(getattr(ensemble, n).__doc__ for n in ensemble.__all__)
    ids = [tokenizer(text[:60_000], add_special_tokens=False, verbose=False).input_ids for text in texts]
    rows = torch.cat([torch.tensor(part[: TOKENS * ROWS]).view(ROWS, TOKENS) for part in ids])
    rows[:, 0] = tokenizer.cls_token_id
    order = torch.randperm(2 * ROWS, generator=torch.Generator().manual_seed(0))
    return rows[order], order // ROWS


class DistilBERT(nn.Module):
    data = staticmethod(sentences)
    middle = "bert.distilbert.transformer.layer.3.ffn.lin1.weight"

    def __init__(self):
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        self.bert = AutoModelForSequenceClassification.from_pretrained(NAME).train()

    def forward(self, x):
        return self.bert(x).logits


class LoRA(DistilBERT):
    middle = "bert.base_model.model.distilbert.transformer.layer.3.ffn.lin1.weight"

    def __init__(self):
        from peft import LoraConfig, get_peft_model

        super().__init__()
        config = LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["q_lin", "v_lin"])
        self.bert = get_peft_model(self.bert, config)
