"""export_models.py FOLDER MINILM: writes small models as their libraries' own exporters do, with random weights."""

import sys
import warnings
from pathlib import Path

import lightgbm
import numpy as np
import onnxmltools
import torch
import transformers
from onnxmltools.convert.common.data_types import FloatTensorType
from onnxruntime.transformers import optimizer
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

warnings.filterwarnings("ignore")
torch.manual_seed(0)
folder = Path(sys.argv[1])


class FirstOutput(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, mask=None):
        return (self.inner(x) if mask is None else self.inner(x, attention_mask=mask))[0]


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(100, 16)
        self.layers = torch.nn.LSTM(16, 32, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        steps, (hidden, _) = self.layers(self.embedding(x))
        return steps[:, -1], hidden


def small(name, task, **settings):
    return FirstOutput(getattr(transformers, name + task)(getattr(transformers, name + "Config")(**settings)))


image = {"x": torch.randn(2, 3, 32, 32)}
tokens = {"x": torch.ones(2, 9, dtype=torch.long)}
masked = {**tokens, "mask": torch.ones(2, 9, dtype=torch.long)}
vit = {"num_hidden_layers": 2, "hidden_size": 96, "intermediate_size": 64, "image_size": 32}
for name, module, example in [
    ("resnet", small("ResNet", "ForImageClassification", depths=[1] * 4, hidden_sizes=[16] * 4), image),
    ("vit", small("ViT", "ForImageClassification", **vit), image),
    ("distilbert", small("DistilBert", "ForSequenceClassification", n_layers=2, vocab_size=100, dim=96), masked),
    ("gpt2", small("GPT2", "Model", n_layer=1, vocab_size=100, n_embd=96, use_cache=False), masked),
    ("lstm", Recurrent(), tokens),
]:
    axes = {0: "batch"} if example is image else {0: "batch", 1: "length"}
    for exporter, options in {
        "traced": {"dynamo": False, "dynamic_axes": dict.fromkeys(example, axes), "opset_version": 17},
        "dynamo": {"dynamo": True, "dynamic_shapes": [axes] * len(example), "external_data": False, "verbose": False},
    }.items():
        file = folder / f"{name}_{exporter}.onnx"
        torch.onnx.export(module.eval(), tuple(example.values()), file, input_names=list(example), **options)

samples, classes = np.random.default_rng(0).standard_normal((90, 4), np.float32), np.arange(90) % 3
for name, estimator in {
    "forest": RandomForestClassifier(5, random_state=0),
    "logistic": make_pipeline(StandardScaler(), LogisticRegression()),
    "neighbours": KNeighborsClassifier(),
}.items():
    (folder / f"{name}.onnx").write_bytes(to_onnx(estimator.fit(samples, classes), samples[:1]).SerializeToString())
boosted = lightgbm.LGBMClassifier(n_estimators=3, verbose=-1).fit(samples, classes)
converted = onnxmltools.convert_lightgbm(boosted, initial_types=[("x", FloatTensorType([None, 4]))])
(folder / "lightgbm.onnx").write_bytes(converted.SerializeToString())

optimizer.optimize_model(sys.argv[2], "bert", 12, 384).save_model_to_file(str(folder / "minilm_fused.onnx"))
