"""Workflows beside LangGraph, and how their costs grow."""
