"""What is being learnt: each sample's target, its loss and its metrics. Workers run these."""
