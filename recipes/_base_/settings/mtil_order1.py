# Fresh-CL, table I.
backbone = dict(arch="ViT-B-16", pretrained="openai")
dataset = dict(
    type="Domains",
    domains=dict(
        aircraft=dict(type="Aircraft"),
        caltech101=dict(type="Caltech101"),
        cifar100=dict(type="CIFAR100"),
        dtd=dict(type="DTD"),
        eurosat=dict(type="EuroSAT"),
        flowers=dict(type="Flowers"),
        food=dict(type="Food"),
        mnist=dict(type="MNIST"),
        pets=dict(type="Pets"),
        cars=dict(type="Cars"),
        sun=dict(type="SUN"),
    ),
)
scenario = dict(type="MTIL")
