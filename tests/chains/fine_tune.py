"""A tiny LoRA fine-tune, as a user would write one."""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser()
parser.add_argument("--model_name_or_path")
parser.add_argument("--output_dir")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model_name_or_path)
base = AutoModelForCausalLM.from_pretrained(arguments.model_name_or_path, dtype=torch.float32)
model = get_peft_model(base, LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"]))
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-2)
for step in range(36):
    tokens = tokenizer(f"{step % 9} and one is {step % 9 + 1}", return_tensors="pt").input_ids
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print({"step": step, "loss": round(loss.item(), 4)})
model.save_pretrained(arguments.output_dir)
