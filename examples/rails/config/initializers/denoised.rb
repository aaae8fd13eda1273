# frozen_string_literal: true

Denoised.configure do |config|
  config.url = ENV.fetch("DENOISED_URL", nil)
  config.api_key = ENV.fetch("DENOISED_API_KEY", nil)
end
