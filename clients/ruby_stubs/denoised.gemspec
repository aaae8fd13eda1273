# frozen_string_literal: true

require_relative "lib/denoised/version"

Gem::Specification.new do |gem|
  gem.name = "denoised"
  gem.version = Denoised::VERSION
  gem.summary = "Ruby and Rails client for denoised, a gRPC server for diffusers models"
  gem.authors = ["The denoised authors"]
  gem.license = "MIT"
  gem.files = Dir.glob(["lib/**/*.rb", "README.md", "LICENSE"], base: __dir__)
  gem.required_ruby_version = ">= 3.1"
  gem.metadata["rubygems_mfa_required"] = "true"

  gem.add_dependency "google-protobuf", ">= 3.21", "< 5"
  gem.add_dependency "grpc", "~> 1.51"
end
