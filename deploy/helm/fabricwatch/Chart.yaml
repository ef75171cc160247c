apiVersion: v2
name: fabricwatch
description: Names the cause and the culprit of stalls and slowdowns in NCCL jobs
type: application
version: 0.1.0
