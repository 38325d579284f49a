apiVersion: v2
name: tokenloom
description: A serving cluster for GGUF language models
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0" # for the preStop sleep
