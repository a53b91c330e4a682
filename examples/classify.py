"""Classifies sentences with an unmodified DistilBERT on a simulated Trainium2 core."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import torch_neuronsim

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = [
    "A patient, generous film that earns every one of its tears.",
    "Two hours I will never get back.",
    "The plot is thin, but the cast is having so much fun that I did too.",
]

model = AutoModelForSequenceClassification.from_pretrained(NAME).eval()
batch = AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt")
compiled = torch.compile(model, backend="neuronsim", fullgraph=True, options={"fallback": "error"})

with torch.no_grad(), torch_neuronsim.profile() as profile:
    logits = compiled(**batch).logits
    expected = model(**batch).logits
torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)

for sentence, scores in zip(SENTENCES, logits.softmax(-1), strict=True):
    print(f"{model.config.id2label[int(scores.argmax())]:8} {scores.max():6.1%}  {sentence}")
print(f"\nlogits differ from eager's by at most {(logits - expected).abs().max():.1e}\n")
print(profile)
