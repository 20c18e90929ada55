"""May this engine take this job?"""
