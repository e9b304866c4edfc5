"""Fine-tune SmolLM2-135M with autocast, gradient checkpointing and LoRA. This program knows nothing of Foretune.

    foretune tune --patch --out tuned_configs -- python examples/finetune.py
    FORETUNE_CONFIG_DIR=tuned_configs foretune run --patch --report -- python examples/finetune.py

It needs transformers and peft. Give `reentrant` as an argument for that kind of checkpoint.
"""

import statistics
import sys
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME, STEPS, TOKENS = "HuggingFaceTB/SmolLM2-135M", 6, 128
TEXT = "Bees find their way home by the angle of the sun, and dance to tell each other where the flowers are. "

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
model.gradient_checkpointing_enable({"use_reentrant": "reentrant" in sys.argv})
model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")).train()
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
tokens = AutoTokenizer.from_pretrained(NAME)(TEXT * 8, return_tensors="pt").input_ids[:, :TOKENS]

seconds = []
for step in range(STEPS):
    started = time.perf_counter()
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    seconds.append(time.perf_counter() - started)
    print(f"step {step}: loss {loss.item():.4f}")
print(f"{statistics.median(seconds[1:]) * 1e3:.0f} ms a step")
