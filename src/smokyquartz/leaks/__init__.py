"""The loss test: has a model learnt a benchmark's test items?"""
