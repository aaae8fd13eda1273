# frozen_string_literal: true

module Denoised
  # A client's settings, which README.md describes. One that is nil or empty takes its default.
  class Configuration
    DEFAULTS = {
      url: "127.0.0.1:50051", api_key: nil, ca_cert: nil, client_cert: nil, client_key: nil,
      retry_for: 5, reconnect_for: 120
    }.freeze
    private_constant :DEFAULTS

    attr_writer(*DEFAULTS.keys)

    DEFAULTS.each do |name, default|
      define_method(name) do
        [instance_variable_get("@#{name}"), from_environment(name)].find { |value| !value.to_s.empty? } || default
      end
    end

    def initialize(**settings)
      settings.each do |name, value|
        raise ArgumentError, "unknown setting #{name}; use #{DEFAULTS.keys.join(', ')}" unless DEFAULTS.key?(name)

        public_send("#{name}=", value)
      end
    end

    def to_h = DEFAULTS.keys.to_h { |name| [name, public_send(name)] }

    # Without the keys, because error pages and logs print this.
    def inspect = "#<#{self.class} #{url}>"

    private

    def from_environment(name)
      case name
      when :url, :api_key then ENV.fetch("DENOISED_#{name.upcase}", nil)
      when :ca_cert, :client_cert, :client_key
        ENV.fetch("DENOISED_#{name.upcase}", nil) if url.to_s.match?(/\A\s*grpcs:/i)
      end
    end
  end
end
