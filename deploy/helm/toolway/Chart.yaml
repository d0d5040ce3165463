apiVersion: v2
name: toolway
description: A multi-tenant MCP gateway
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
