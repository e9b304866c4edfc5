"""Write text with SmolLM2-135M. This program knows nothing of Foretune.

    foretune tune --patch --out tuned_configs -- python examples/generate.py
    FORETUNE_CONFIG_DIR=tuned_configs foretune run --patch --report -- python examples/generate.py

It needs transformers. Give `bfloat16` as an argument to run in that.
"""

import sys
import time

from transformers import AutoModelForCausalLM, AutoTokenizer

NAME, TOKENS = "HuggingFaceTB/SmolLM2-135M", 64

model = AutoModelForCausalLM.from_pretrained(NAME, dtype=sys.argv[1] if sys.argv[1:] else "float32")
tokenizer = AutoTokenizer.from_pretrained(NAME)
prompt = tokenizer("The ferry leaves at noon, so we had time to walk along the harbour and", return_tensors="pt")
for _ in range(2):  # The first time, weights are still being read from the disk.
    started = time.perf_counter()
    written = model.generate(**prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, pad_token_id=0)
print(tokenizer.decode(written[0]))
print(f"{(time.perf_counter() - started) / TOKENS * 1e3:.1f} ms a token")
