backbone: {arch: ViT-B-16, pretrained: openai}
dataset: {type: Domains}
scenario: {type: MTIL}
