"""Record what `transformers` gives, for the tests to hold our conversion to.

Run `python -m tests.record_reference` where torch, transformers and gguf are installed.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from tests.support.bert_models import EMBEDDER, TEXTS
from tests.support.tiny_models import REFERENCE_FOLDERS, write_llama_folder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "Zürich, 東京 and 🙂 cost 1234.56 €;\tit's  true",
    [{"role": "user", "content": "Name three colours."}],
]
NEW_TOKENS, TOP = 16, 3


def record(model, ids):
    tokens = list(ids)
    with torch.no_grad():
        for _ in range(NEW_TOKENS):
            logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
            tokens.append(int(logprobs[-1].argmax()))
    top = logprobs.topk(TOP)
    return {
        "prompt_ids": ids,
        "output_ids": tokens[len(ids) :],
        # Entry i is about token i + 1 of the prompt followed by the output.
        "logprobs": [round(float(logprobs[i, t]), 5) for i, t in enumerate(tokens[1:])],
        "top_ids": top.indices.tolist(),
        "top_logprobs": [[round(value, 5) for value in row] for row in top.values.tolist()],
    }


def record_embeddings():
    tokenizer, model = AutoTokenizer.from_pretrained(EMBEDDER), AutoModel.from_pretrained(EMBEDDER)
    cases = []
    for text in TEXTS:
        ids = tokenizer(text).input_ids
        with torch.no_grad():
            vector = model(torch.tensor([ids])).last_hidden_state[0].mean(0)
        cases.append({"ids": ids, "vector": [round(value, 5) for value in vector.tolist()]})
    return cases


def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    cases = []
    for prompt in PROMPTS:
        text = prompt
        if not isinstance(prompt, str):
            text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        case = record(model, tokenizer(text).input_ids)
        output = tokenizer.decode(case["output_ids"], skip_special_tokens=True)
        cases.append({"prompt": prompt, "text": output, **case})

    tiny = {}
    for name, options in REFERENCE_FOLDERS.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_llama_folder(Path(scratch), **options)
            prompt = "Good morning, a  Zürich morning! " * 4
            fast = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            case = record(model, fast(prompt).input_ids)
            tiny[name] = {"prompt": prompt, **{k: case[k] for k in ("prompt_ids", "output_ids")}}
    reference = {"transformers": transformers.__version__, "default_model": cases, "tiny": tiny}
    reference["embeddings"] = record_embeddings()
    Path(__file__).with_name("reference.json").write_text(json.dumps(reference) + "\n")


if __name__ == "__main__":
    main()
