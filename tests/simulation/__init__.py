"""The production router, engine, detokenizer and client logic, on a simulated network.

python -m tests.simulation --seed N [--scenario NAME] [--workers N] [--requests N]
"""
