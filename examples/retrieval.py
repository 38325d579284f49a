"""Finds the passages that answer a question: python examples/retrieval.py "Where do bees live?"

The cluster needs a model that embeds and one that reranks. docs/embeddings.md starts both.
"""

import argparse
import os

import numpy as np

from tokenloom import BlockingRouterClient

PASSAGES = [
    "A loom holds the warp threads taut while the weft is passed between them.",
    "Honey bees nest in hollow trees, and keepers give them wooden hives.",
    "A bee may visit a hundred flowers on one flight.",
    "Bread rises because yeast turns sugar into gas.",
    "Wasps build their nests out of chewed wood.",
    "The tides follow the pull of the moon.",
]

parser = argparse.ArgumentParser()
parser.add_argument("question")
parser.add_argument("--router", default=os.environ.get("TOKENLOOM_ROUTER", "tcp://127.0.0.1:30400"))
flags = parser.parse_args()

with BlockingRouterClient(flags.router) as client:
    models = {model.task: model.name for model in client.status().models if model.workers}
    if not {"embed", "rerank"} <= models.keys():
        parser.error("the cluster needs a model that embeds and one that reranks")

    # Vectors have a length of 1, so their dot products are cosines.
    index = np.array(client.embed(PASSAGES, model=models["embed"]).vectors)
    (query,) = client.embed(flags.question, model=models["embed"]).vectors
    nearest = [PASSAGES[number] for number in np.argsort(-(index @ query))[:3]]

    # A reranker reads the question beside each passage, which is slower and more exact.
    for number, score in client.rerank(flags.question, nearest, model=models["rerank"]).results:
        print(f"{score:6.2f}  {nearest[number]}")
