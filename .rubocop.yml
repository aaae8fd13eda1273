AllCops:
  TargetRubyVersion: 3.1
  NewCops: enable
  SuggestExtensions: false
  Exclude:
    - .venv/**/*
    - clients/ruby_stubs/lib/denoised/v1/*
    - examples/rails/{tmp,vendor}/**/*

Style/StringLiterals:
  EnforcedStyle: double_quotes

Style/Documentation:
  Exclude:
    - examples/**/*
    - tests/**/*

Metrics:
  Exclude:
    - tests/**/*
    - examples/rails/db/**/*
    - clients/ruby_stubs/lib/denoised/v1/*

Metrics/AbcSize:
  Max: 21

Metrics/CyclomaticComplexity:
  Max: 8
