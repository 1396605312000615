"""Runs a Program under a Plan: state, schedules, devices and process groups."""
