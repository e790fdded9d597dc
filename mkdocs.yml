site_name: Outlive
site_description: Agent state that outlives the process.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: |
  __pycache__/
  node_modules/
hooks: [docs/.site/tables.py]

theme:
  name: material
  font: false  # or every reader's browser would call a font service
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.snippets: {check_paths: true}
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths:
            - core
            - adapters/adk
            - adapters/openai_agents
            - adapters/langgraph
            - adapters/agent_framework
            - adapters/pydantic_ai
            - conformance
          options:
            extensions: [docs/.site/operations.py]
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            filters: ["!^_", "!^model_config$"]
            heading_level: 2
            inherited_members: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - index.md
      - tutorial.md
      - changelog.md
  - Recipes:
      - Tasks:
          - recipes/idempotency-keys.md
          - recipes/no-keys.md
          - recipes/approvals-in-chat.md
          - recipes/streaming.md
          - recipes/fan-out.md
          - recipes/undo.md
          - recipes/crash-test.md
          - recipes/rolling-deploy.md
          - recipes/moving-in.md
      - Your framework:
          - frameworks/adk.md
          - frameworks/openai-agents.md
          - frameworks/langgraph.md
          - frameworks/agent-framework.md
          - frameworks/pydantic-ai.md
          - frameworks/another.md
      - Production:
          - operating/production.md
          - operating/postgres.md
          - operating/growing.md
          - operating/data.md
          - operating/console.md
      - Applications:
          - examples/adk_billing/README.md
          - examples/fastapi_service/README.md
          - examples/langgraph_checkout/README.md
          - examples/chatkit/README.md
  - Concepts:
      - The ideas:
          - concepts/ledger.md
          - concepts/effects.md
          - concepts/runs.md
          - concepts/waits.md
          - concepts/workers.md
          - concepts/threads.md
          - concepts/memory.md
          - concepts/glossary.md
      - The evidence:
          - concepts/guarantees.md
          - concepts/conformance.md
          - concepts/performance.md
          - architecture.md
  - Reference:
      - reference/index.md
      - Core:
          - reference/ledger.md
          - reference/effects.md
          - reference/runs.md
          - reference/waits.md
          - reference/workers.md
          - reference/threads.md
          - reference/memory.md
          - reference/operating.md
          - reference/web.md
          - reference/cli.md
      - Frameworks:
          - reference/adk.md
          - reference/openai-agents.md
          - reference/langgraph.md
          - reference/agent-framework.md
          - reference/pydantic-ai.md
          - reference/adapter.md
      - reference/conformance.md
