"""A signal turns a query into candidates and scores. A new one is a file here and a line in `SIGNALS`."""

from xmr.search.signals import embedding, examples, image, keywords, labels, retrieval, text

SIGNALS = {
    "image": image.create_scorer,
    "text": text.create_scorer,
    "retrieval": retrieval.create_scorer,
    "keywords": keywords.create_scorer,
    "embedding": embedding.create_scorer,
    "labels": labels.create_scorer,
    "examples": examples.create_scorer,
}
LABEL_SIGNALS = ("labels", "embedding")  # `focus` moves weight between these and the others
