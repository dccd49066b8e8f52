backbone: {arch: ViT-B-16, pretrained: openai}
dataset: {type: ImageFolder}
scenario: {type: ClassIncremental}
