"""Estimators of variance, and error bars."""
