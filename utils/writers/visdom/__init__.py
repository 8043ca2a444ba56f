"""The live visdom dashboard. Only this package imports visdom and torchnet."""
