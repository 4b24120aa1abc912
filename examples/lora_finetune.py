"""Fine-tune with LoRA, and catch an adapter that never reaches the optimizer.

python examples/lora_finetune.py [MODEL]     # needs transformers and peft
"""

import sys
from pydoc_data.topics import topics

import pytorch_lightning as pl
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from ckptwatch import CkptWatch


class Tuned(pl.LightningModule):
    def __init__(self, name, is_faulty):
        super().__init__()
        base = AutoModelForCausalLM.from_pretrained(name)
        before_adapter = list(base.parameters())
        self.model = get_peft_model(base, LoraConfig(r=8, task_type="CAUSAL_LM")).train()
        # The classic mistake: the list of parameters is made before the adapter is added.
        self.trained = before_adapter if is_faulty else [p for p in self.parameters() if p.requires_grad]

    def training_step(self, tokens, batch_idx):
        loss = self.model(input_ids=tokens, labels=tokens).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.trained, lr=3e-4)


def main(name="distilbert/distilgpt2"):
    text = " ".join(topics.values())[:20_000]  # Python's own language reference.
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    batches = DataLoader(tokens[: 32 * 20].view(-1, 32), batch_size=4, shuffle=True)
    for is_faulty in (False, True):
        watch = CkptWatch({"preset": "finetune", "on_error": "stop"})
        trainer = pl.Trainer(max_epochs=3, callbacks=[watch], log_every_n_steps=1, enable_model_summary=False)
        trainer.fit(Tuned(name, is_faulty), batches)
        print("faulty: " if is_faulty else "healthy:", [(r.step, r.verdict) for r in watch.reports])


if __name__ == "__main__":
    main(*sys.argv[1:])
