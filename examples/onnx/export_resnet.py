"""Export an ImageNet ResNet-18 as an ONNX file that scores CIFAR-10's ten classes, untrained.

Each class takes the mean of the classifier's rows for a few ImageNet classes that are like it.
"""

import argparse

import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

LIKE = {
    "airplane": ["airliner", "warplane"],
    "automobile": ["sports car", "convertible", "beach wagon"],
    "bird": ["robin", "house finch", "ostrich"],
    "cat": ["tabby", "Egyptian cat", "Persian cat"],
    "deer": ["gazelle", "impala", "hartebeest"],
    "dog": ["beagle", "golden retriever", "Japanese spaniel"],
    "frog": ["bullfrog", "tree frog", "tailed frog"],
    "horse": ["sorrel"],
    "ship": ["liner", "container ship", "speedboat"],
    "truck": ["trailer truck", "moving van", "fire engine"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    parser.add_argument("--size", type=int, default=64, help="the images' height and width")
    args = parser.parse_args()

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    names = torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]
    rows = [[names.index(name) for name in like] for like in LIKE.values()]
    for key in ("fc.weight", "fc.bias"):
        weights[key] = torch.stack([weights[key][indices].mean(0) for indices in rows])
    model = torchvision.models.resnet18(num_classes=len(LIKE)).eval()
    model.load_state_dict(weights)
    torch.onnx.export(
        model,
        (torch.zeros(1, 3, args.size, args.size),),
        args.output,
        input_names=["images"],
        output_names=["scores"],
        dynamic_axes={"images": {0: "batch"}, "scores": {0: "batch"}},
        dynamo=False,
    )


if __name__ == "__main__":
    main()
