name: Validate checkpoints
description: Fail the job if a model checkpoint is damaged, with an annotation for each fault.
branding:
  icon: check-circle
  color: green

inputs:
  paths:
    description: Checkpoints, runs or URLs, one a line. Shell wildcards are expanded.
    required: true
  against:
    description: A checkpoint, or a lock file from `ptree inspect --json --digest`, to agree with.
    default: ""
  quick:
    description: Check metadata and sizes, and read no values.
    default: "false"
  finite:
    description: Also fail on NaN and infinity.
    default: "false"
  strict:
    description: Fail on warnings too.
    default: "false"
  summary:
    description: >-
      Put a report on each path in the job's summary: `inspect`, `log`, or `diff` from the
      checkpoint that `against` names.
    default: ""
  arguments:
    description: More options for `ptree validate`, one word a line.
    default: ""
  ptree:
    description: >-
      The ptree command to run. By default, the version that this action comes with is installed
      into a virtual environment, which needs a `python3` of 3.11 or later.
    default: ""

runs:
  using: composite
  steps:
    # Inputs arrive as variables: a file's name must never become part of the script.
    - shell: bash
      env:
        INPUT_PATHS: ${{ inputs.paths }}
        INPUT_AGAINST: ${{ inputs.against }}
        INPUT_QUICK: ${{ inputs.quick }}
        INPUT_FINITE: ${{ inputs.finite }}
        INPUT_STRICT: ${{ inputs.strict }}
        INPUT_SUMMARY: ${{ inputs.summary }}
        INPUT_ARGUMENTS: ${{ inputs.arguments }}
        INPUT_PTREE: ${{ inputs.ptree }}
      run: bash "$GITHUB_ACTION_PATH/validate.sh"
