"""What joins the core to other libraries: Lightning, transformers, torchmetrics and torch's attention kernels."""
