apiVersion: v2
name: fleetctl
description: Tests GPU fleets, and tells hardware faults from code
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">= 1.27.0-0"
